"""What an administrator may ask. A router passes these errands to its workers, and they to their engines."""

from collections.abc import Container
from typing import Any, Literal, get_args

from msgspec import Struct

ADMIN_RPC_PATH = "/internal/errand"  # an AdminRequest in, and its AdminResult out, as JSON

MemoryTag = Literal["weights", "kv_cache"]
MEMORY_TAGS: tuple[MemoryTag, ...] = get_args(MemoryTag)
LOCAL_GENERATION = -1  # of a change to a worker that has no router. The first router to come undoes it.


def sorted_tags(tags: Container[MemoryTag]) -> tuple[MemoryTag, ...]:
    """Each once, so that equal states compare equal."""
    return tuple(tag for tag in MEMORY_TAGS if tag in tags)


class AdminState(Struct, frozen=True, omit_defaults=True):
    """All that has been asked, as one value, so that a worker which missed any of it can catch up in one step."""

    generation: int = 0  # a router raises it with each change to the whole pool
    released: tuple[MemoryTag, ...] = ()
    source: str | None = None  # of the weights, if not the one in the worker's settings
    fingerprint: str = ""  # of those weights. Without one, they are those that the worker started with.


class PoolState(Struct, frozen=True, omit_defaults=True):
    """What must outlast a pool's processes. It is stored, so later releases must go on reading these fields."""

    version: int = 0  # it rises with each write, from 1
    admin: dict[str, AdminState] = {}  # by origin
    commits: dict[str, str] = {}  # the first that a hub's branch or tag resolved to, by the keys of `pool_state`


class SyncPoolState(Struct, tag=True):
    """Gives a worker the pool's stored state."""

    state: PoolState


class GetLatestState(Struct, tag=True):
    """Tell the latest states that any router has sent. A status would bring them too late for the next change."""


class InspectWeights(Struct, tag=True):
    """Check that these weights fit the model, and find their fingerprint. It changes nothing."""

    source: str | None


class ApplyAdminState(Struct, tag=True):
    state: AdminState
    seconds: float  # for running requests to finish


class FlushCache(Struct, tag=True):
    pass


class ReadWeight(Struct, tag=True):
    name: str
    rows: int


AdminRequest = SyncPoolState | GetLatestState | InspectWeights | ApplyAdminState | FlushCache | ReadWeight


class AdminResult(Struct, kw_only=True, omit_defaults=True):
    refusal: str | None = None
    busy: bool = False  # pages are still held, so nothing has been done
    exits: bool = False  # the worker does, and the one that replaces it will take the change
    fingerprint: str = ""
    released: tuple[MemoryTag, ...] = ()
    given: AdminState = AdminState()
    stored: PoolState = PoolState()
    root_hash: bytes = b""
    flushed_pages: int = 0
    shape: tuple[int, ...] = ()
    values: list[Any] = []
