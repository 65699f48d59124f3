"""The operator's settings. The chart passes them as BATON_* variables."""

from typing import Annotated, Any, Literal

from pydantic import Field

from baton.config.settings import CommaSeparated, ServerSettings

PullPolicy = Literal["Always", "IfNotPresent", "Never"]
_Namespace = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")]


class OperatorSettings(ServerSettings):
    namespace: CommaSeparated[_Namespace] = Field(default=[])
    """The namespaces whose pools are reconciled, separated by commas. Default: all."""
    image: str
    """The router image."""
    image_pull_policy: PullPolicy | None = None
    """The pull policy of the router image."""
    worker_image: str | None = None
    """The worker image of pools that set no `spec.image`. Default: `image`."""
    worker_image_pull_policy: PullPolicy | None = None
    """The pull policy of the worker image."""
    redis_image: str = "docker.io/library/redis:8.2-alpine"
    """The Redis image, for pools that need Redis and set no `redis.url`."""
    metrics_from: list[dict[str, Any]] = Field(default=[])
    """NetworkPolicy peers, as JSON, that may reach the workers' HTTP port to scrape metrics."""
    resync_seconds: Annotated[float, Field(ge=0.1, le=3600)] = 30
    """How often each pool is reconciled when no watch event arrives."""
    scale_down_seconds: Annotated[float, Field(ge=10, le=86400)] = 300
    """The autoscaler's stabilization window: how long fewer workers must have been enough before a role shrinks."""
