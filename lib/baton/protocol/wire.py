"""The messages between a router and a worker.

One WebSocket, the link, carries all of a router's jobs for a worker, with one MessagePack value in each message.
Each job on a link is a call. When the link closes, the worker cancels its calls.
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
SILENT_SECONDS = 4.0  # A router counts a worker as lost after this much silence.
SILENT_ROUTER_SECONDS = 15.0  # A worker closes a router's link after this much silence.
MAX_WAIT_SECONDS = 10.0**6
MAX_WORKER_CHOICES = 4096  # that one router has on a worker, running and waiting together, by `worker_weight`
MAX_MESSAGE_BYTES = 32 << 20  # millions of tokens, and still within a frame to the engine
RESERVED_DECODE_TOKENS = 64  # Admission leaves KV for this many more tokens of each running sequence.
_EVENTS_PER_MESSAGE = 4096

_Key = TypeVar("_Key")


class JobDispatch(Struct, kw_only=True, omit_defaults=True):
    """A job and its routing, sent to both workers of a pair. Without a room, one worker of either role serves it."""

    job: Job
    bootstrap_host: str | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    bootstrap_room: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    wait_seconds: Annotated[float, Meta(gt=0, le=MAX_WAIT_SECONDS)] = 60.0  # how long each side waits for the other
    max_local_tokens: int = 0  # Decode prefills locally if at most this many prompt tokens are uncached.
    itl_target: Annotated[float, Meta(ge=0)] | None = None  # the ITL target, which limits other prompts' chunks
    timed: bool = False  # asks for StageTimings, for the request's timeline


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
    steps: int = 0  # since start-up. A router sees from it that the worker makes progress.
    queued_tokens: int = 0  # prompt tokens that wait for prefill on this worker
    step_cost: StepCostModel = field(default=StepCostModel(), name="pace")  # The operator reads other releases too.
    speculated_tokens: int = 0
    speculated_tokens_accepted: int = 0
    jumped_tokens: int = 0
    prompt_tokens_admitted: int = 0
    prefix_hit_tokens: int = 0  # the admitted prompt tokens that were cached


class KVCacheEvents(Struct, frozen=True, omit_defaults=True):
    """How a worker's prefix cache has changed since the link's last status, as keys from `block_hash`."""

    reset: bool = False  # Forget all earlier events: a snapshot follows, on a new link or one that fell behind.
    stored: list[int] = []
    evicted: list[int] = []


class AdapterStatus(Struct, frozen=True, omit_defaults=True):
    """The state of one LoRA adapter on a worker. With neither `digest` nor `refusal`, it is still loading."""

    digest: str = ""
    refusal: str | None = None
    resolved: tuple[str, str] | None = None  # for a hub branch or tag: its `adapter_key`, and the commit it resolved to


class WorkerStatus(Struct, frozen=True, kw_only=True):
    protocol: int = WORKER_PROTOCOL  # A router reads this field first, so it must keep its name and type.
    id: str  # identifies the process, so it changes when a worker restarts at the same address
    role: Role
    revision: str
    ready: bool
    load: EngineLoad
    stuck: bool = False  # its engine has stopped making progress
    downloading: bool = False
    obstacle: str | None = None  # why it cannot start loading, such as a missing RDMA device, and the fix
    origin: str = ""  # a digest of the model that its settings name. Workers of one origin share an AdminState.
    given: AdminState = AdminState()  # the desired state, as last sent by any router
    state: AdminState = AdminState()  # the applied state. It differs from `given` after a failure or a local change.
    paused: bool = False  # It takes no new requests, so that it can apply a new state.
    state_version: int | None = None  # of the PoolState that it has, or 0. None: its pool stores no state.
    core_group: str = ""  # equal on workers that lend each other their idle cores, and empty on all others
    # The rest is known once the model has loaded.
    source: str = ""  # of the weights that it serves
    commit: str | None = None  # of those, if they are from the hub
    unpinned: dict[str, str] = {}  # commits that it has resolved, and that the pool has not pinned yet
    fingerprint: str = ""
    files_digest: str = ""  # as in its ModelCard
    generates: bool = True  # False for an embedding or reranking model
    card_digest: str = ""
    context_tokens: int = 0
    bootstrap_port: int | None = None
    streams: int | None = None  # of a prefill worker that can decode: the choices of its jobs that have no room
    idle_step_seconds: float = 0.0  # a step of one stream with no context, which is the lowest possible ITL
    transfer_path: TransferPath | None = None
    transfer_bytes_per_second: int | None = None
    page_size: int = 0
    window_pages: tuple[int, ...] = (0,)  # of each cache group, as in KVCacheSpec
    max_requests: int = 0
    batch_tokens: int = 0
    root_hash: bytes = b""  # the root of its block hashes, if it reports cache events
    cache: KVCacheEvents | None = None
    adapters: dict[str, AdapterStatus] = {}  # by name
    slots: list[str] = []  # the digests of the adapters that are loaded on its device
    slow_paths: dict[str, str] = {}  # by SlowPathKind: what has fallen back to a slower path, and why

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
    """Asks a worker that reports cache events for a full snapshot."""


class Drained(Struct, tag=True):
    """This router has no stream left that needs the weights which the worker is about to replace or release."""

    generation: int  # of the AdminState that the worker is waiting to apply


class Heartbeat(Struct, tag=True):
    """A router sends one every second."""


RouterMessage = OpenCall | CloseCall | EndChoice | RequestCacheSnapshot | Drained | Heartbeat
WorkerMessage = WorkerStatus | list[tuple[int, Event]]  # events by call, usually those of one step of the engine


def batch_events(events: list[tuple[_Key, Event]]) -> Iterator[list[tuple[_Key, Event]]]:
    """Split the events into batches that each fit in one message. There is always at least one batch."""
    start = 0
    for index, (_, event) in enumerate(events):
        large = event.hidden if isinstance(event, Tokens) else isinstance(event, PromptLogprobs)
        if index > start and (large or index - start == _EVENTS_PER_MESSAGE):
            yield events[start:index]
            start = index
    yield events[start:]
