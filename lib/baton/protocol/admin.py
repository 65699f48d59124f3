"""Admin requests and the state that they set. A router forwards a request to its workers, and they to engines."""

from collections.abc import Container
from typing import Any, Literal, get_args

from msgspec import Struct

ADMIN_RPC_PATH = "/internal/errand"  # takes an AdminRequest and returns an AdminResult, as JSON

MemoryTag = Literal["weights", "kv_cache"]
MEMORY_TAGS: tuple[MemoryTag, ...] = get_args(MemoryTag)
LOCAL_GENERATION = -1  # marks a change on a worker that has no router. The first router to connect undoes it.


def sorted_tags(tags: Container[MemoryTag]) -> tuple[MemoryTag, ...]:
    """Deduplicate and order the tags, so that equal states compare equal."""
    return tuple(tag for tag in MEMORY_TAGS if tag in tags)


class AdminState(Struct, frozen=True, omit_defaults=True):
    """The desired state that all admin requests add up to. A worker that missed some catches up in one step."""

    generation: int = 0  # A router increments it with each pool-wide change.
    released: tuple[MemoryTag, ...] = ()  # the memory that workers have freed
    source: str | None = None  # of the weights, if they were updated from those in the worker's settings
    fingerprint: str = ""  # of those weights. Empty means the weights that the worker started with.


class PoolState(Struct, frozen=True, omit_defaults=True):
    """The state that outlives a pool's processes. It is a stored format, so later releases must read these fields."""

    version: int = 0  # incremented by each write, starting at 1
    admin: dict[str, AdminState] = {}  # by `WorkerStatus.origin`
    commits: dict[str, str] = {}  # the pinned commit of each hub branch or tag, by `model_key` or `adapter_key`


class SyncPoolState(Struct, tag=True):
    """Give a worker the pool's stored state."""

    state: PoolState


class GetLatestState(Struct, tag=True):
    """Ask for the latest states that any router has sent. The periodic status may be too old for the next change."""


class InspectWeights(Struct, tag=True):
    """Check that these weights fit the model, and compute their fingerprint. It changes nothing."""

    source: str | None


class ApplyAdminState(Struct, tag=True):
    state: AdminState
    seconds: float  # how long running requests may take to finish


class FlushCache(Struct, tag=True):
    """Empty the prefix cache."""


class ReadWeight(Struct, tag=True):
    name: str
    rows: int


AdminRequest = SyncPoolState | GetLatestState | InspectWeights | ApplyAdminState | FlushCache | ReadWeight


class AdminResult(Struct, kw_only=True, omit_defaults=True):
    refusal: str | None = None  # the error, if the request was refused
    busy: bool = False  # Pages are still in use, so nothing was done.
    exits: bool = False  # The worker exits, and its replacement will apply the change.
    fingerprint: str = ""
    released: tuple[MemoryTag, ...] = ()
    given: AdminState = AdminState()  # the latest that a router has sent
    stored: PoolState = PoolState()
    root_hash: bytes = b""
    flushed_pages: int = 0
    shape: tuple[int, ...] = ()
    values: list[Any] = []
