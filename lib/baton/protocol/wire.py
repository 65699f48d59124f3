"""What a router and a worker say to each other.

One WebSocket, the link, carries all of a router's jobs for a worker, with one MessagePack value in each message.
The router sends Commands, and the worker sends WorkerMessage. When the link ends, so do its jobs.
"""

from collections.abc import Iterator
from typing import Annotated, TypeVar

from msgspec import Meta, Raw, Struct, field

from baton.config.spec import Role
from baton.protocol.admin import AdminState
from baton.protocol.job import Event, Job, PromptLogprobs, Tokens, TransferPath
from baton.protocol.step_cost import StepCostModel

WORKER_PROTOCOL = 3  # A router serves only with workers of its own protocol.

LINK_PATH = "/internal/link"
CARD_PATH = "/internal/card"  # the ModelCard, as JSON

STATUS_INTERVAL_SECONDS = 1.0  # the longest that a healthy worker's link is silent
SILENT_SECONDS = 4.0  # then a worker counts as lost, though its link is open
SILENT_ROUTER_SECONDS = 15.0  # then a worker ends the link, and with it that router's jobs
MAX_WAIT_SECONDS = 10.0**6
MAX_WORKER_CHOICES = 4096  # that one router has on a worker, running and waiting together, by `worker_weight`
MAX_MESSAGE_BYTES = 32 << 20  # millions of tokens, and still within a frame to the engine
RESERVED_DECODE_TOKENS = 64  # for which admission leaves each running answer room, so that retraction is rare
_EVENTS_PER_MESSAGE = 4096

_Key = TypeVar("_Key")


class Dispatch(Struct, kw_only=True, omit_defaults=True):
    """Both workers of a pair get the same one. Without a room, a decode worker prefills for itself."""

    job: Job
    bootstrap_host: str | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    bootstrap_room: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    wait_seconds: Annotated[float, Meta(gt=0, le=MAX_WAIT_SECONDS)] = 60.0  # of one half of a room, for the other
    keep_tokens: int = 0  # with no more uncached tokens than this, decode does not join the room
    gap_seconds: Annotated[float, Meta(ge=0)] | None = None  # how far other prompts may space this answer's tokens
    timed: bool = False  # asks for Timed events, for the request's timeline


class PageCounts(Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    in_use: int = 0
    quarantined: int = 0


class EngineLoad(Struct, frozen=True, kw_only=True):
    running: int = 0
    waiting: int = 0
    pages: PageCounts = PageCounts()
    prompt_tokens_computed: int = 0
    retractions: int = 0
    steps: int = 0  # so far. A router tells by it that a queue is moving.
    queued_tokens: int = 0  # of prompts that this worker has yet to compute
    step_cost: StepCostModel = field(default=StepCostModel(), name="pace")  # The operator reads other releases too.
    speculated_tokens: int = 0
    speculated_tokens_accepted: int = 0
    jumped_tokens: int = 0
    prompt_tokens_admitted: int = 0
    prefix_hit_tokens: int = 0  # of those


class KVCacheEvents(Struct, frozen=True, omit_defaults=True):
    """How a worker's cache has changed since the link's last status, in the keys of `baton.protocol.block_hash`."""

    reset: bool = False  # forget all before: a snapshot follows, on a new link or on one that fell behind
    stored: list[int] = []
    evicted: list[int] = []


class AdapterStatus(Struct, frozen=True, omit_defaults=True):
    """An adapter on a worker's list. With neither field, it is still loading."""

    digest: str = ""
    refusal: str | None = None
    resolved: tuple[str, str] | None = None  # if the list names a hub's branch or tag: its pin's key, and the commit


class WorkerStatus(Struct, frozen=True, kw_only=True):
    protocol: int = WORKER_PROTOCOL  # A router reads this field first, so it must keep its name and type.
    id: str  # of the process, not of its address
    role: Role
    revision: str
    ready: bool
    load: EngineLoad
    stuck: bool = False  # its engine has stopped making progress
    downloading: bool = False
    obstacle: str | None = None  # what it waits for before it will load, and the fix
    origin: str = ""  # a digest of the model that its settings name. Workers of one origin share an AdminState.
    given: AdminState = AdminState()  # the latest from a router, which other routers learn
    state: AdminState = AdminState()  # what it has: older if it could not take that, or edited on this worker alone
    paused: bool = False  # it finishes its requests, in order to change that state
    state_version: int | None = None  # of the PoolState that it has, or 0. None: its pool stores no state.
    # The rest is known once the model has loaded.
    source: str = ""  # of the weights that it serves
    commit: str | None = None  # of those, if they are from the hub
    unpinned: dict[str, str] = {}  # commits that it has resolved, and that the pool has yet to decide on
    fingerprint: str = ""
    files_digest: str = ""  # as in its ModelCard
    generates: bool = True
    card_digest: str = ""
    context_tokens: int = 0
    bootstrap_port: int | None = None
    idle_step_seconds: float = 0.0  # of one stream with no context: no number of workers gets below it
    transfer_path: TransferPath | None = None
    transfer_bytes_per_second: int | None = None
    page_size: int = 0
    max_requests: int = 0
    batch_tokens: int = 0
    root_hash: bytes = b""  # of its pages' names, if it reports them
    cache: KVCacheEvents | None = None
    adapters: dict[str, AdapterStatus] = {}  # by name
    slots: list[str] = []  # the digests of those that are on its device

    @property
    def loading(self) -> bool:
        return not self.fingerprint and not self.obstacle


class OpenCall(Struct, tag=True):
    call: int  # never used twice on a link
    dispatch: Raw  # decoded on its own, so that a bad one fails only its call


class CloseCall(Struct, tag=True):
    """Follows every OpenCall, and cancels the job if it has not ended. Until then, a draining worker waits."""

    call: int


class EndChoice(Struct, tag=True):
    """The job goes on without this choice."""

    call: int
    choice: int


class RequestCacheSnapshot(Struct, tag=True):
    """Asks for a snapshot of the cache, of a worker that reports it."""


class Drained(Struct, tag=True):
    """This router has no stream left that needs the weights which the worker is about to give up."""

    generation: int  # of the AdminState that the worker is waiting to take


class Heartbeat(Struct, tag=True):
    """A router sends one every second."""


RouterMessage = OpenCall | CloseCall | EndChoice | RequestCacheSnapshot | Drained | Heartbeat
WorkerMessage = WorkerStatus | list[tuple[int, Event]]  # events by call, usually those of one step of the engine


def batch_events(events: list[tuple[_Key, Event]]) -> Iterator[list[tuple[_Key, Event]]]:
    """The events in runs that each fit a message. There is at least one run."""
    start = 0
    for index, (_, event) in enumerate(events):
        large = event.hidden if isinstance(event, Tokens) else isinstance(event, PromptLogprobs)
        if index > start and (large or index - start == _EVENTS_PER_MESSAGE):
            yield events[start:index]
            start = index
    yield events[start:]
