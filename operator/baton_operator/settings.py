"""The operator's settings. The chart passes them as BATON_* variables."""

from typing import Annotated, Any, Literal

from pydantic import Field

from baton.config.settings import CommaSeparated, ServerSettings

PullPolicy = Literal["Always", "IfNotPresent", "Never"]
_Namespace = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]


class OperatorSettings(ServerSettings):
    namespace: CommaSeparated[_Namespace] = Field(default=[])  # default: all
    image: str  # of routers
    image_pull_policy: PullPolicy | None = None
    worker_image: str | None = None  # of workers whose pool names none; default: `image`
    worker_image_pull_policy: PullPolicy | None = None
    redis_image: str = "docker.io/library/redis:8.2-alpine"  # for pools that need one and name none
    metrics_from: list[dict[str, Any]] = Field(default=[])  # NetworkPolicy peers that may reach workers' HTTP port
    resync_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 30  # between passes that no event asked for
    scale_down_seconds: Annotated[float, Field(ge=10, le=86400)] = 300  # for which fewer workers must have sufficed
