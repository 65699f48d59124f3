"""What a router and a worker say to each other. Bodies are JSON, and streams have one JSON value on each line."""

from typing import Annotated

from msgspec import Meta, Struct

from baton.core.job import Job
from baton.core.spec import Role

WORKER_PROTOCOL = 1

GENERATE_PATH = "/internal/generate"  # POST a Dispatch, and read Events. Closing the connection cancels the job.
STATUS_PATH = "/internal/status"  # a stream of WorkerStatus
CARD_PATH = "/internal/card"  # the ModelCard

STATUS_INTERVAL_SECONDS = 1.0  # the longest that a healthy worker's status stream is silent


class Dispatch(Struct, kw_only=True, omit_defaults=True):
    """Both workers of a pair get the same one. Without a room, a decode worker prefills for itself."""

    job: Job
    bootstrap_host: str | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    bootstrap_room: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    wait_seconds: Annotated[float, Meta(gt=0, le=10**6)] = 60.0  # how long one half of a room waits for the other


class PageCounts(Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    in_use: int = 0
    quarantined: int = 0


class Load(Struct, frozen=True, kw_only=True):
    running: int = 0
    waiting: int = 0
    pages: PageCounts = PageCounts()
    prompt_tokens_computed: int = 0
    retractions: int = 0


class WorkerStatus(Struct, frozen=True, kw_only=True):
    protocol: int = WORKER_PROTOCOL
    id: str  # of the process, not of its address
    role: Role
    revision: str
    ready: bool
    load: Load
    # The rest is known once the model has loaded.
    fingerprint: str = ""
    card_digest: str = ""
    context_tokens: int = 0
    bootstrap_port: int | None = None
