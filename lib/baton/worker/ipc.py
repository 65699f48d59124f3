"""The messages between a worker's frontend and its engine process. When their socket pair closes, both exit."""

from msgspec import Struct

from baton.engine.kv_cache.tiers.base import TierStats
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.admin import AdminRequest, AdminResult
from baton.protocol.job import Event, Failed
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import AdapterStatus, EngineLoad, JobDispatch
from baton.utils.slow_paths import SlowPathKind


class StartEngine(Struct, tag=True):
    settings: str  # as JSON, which hides the token
    pool_token: str | None


class SubmitJob(Struct, tag=True):
    dispatch: JobDispatch
    received: float = 0.0  # by `time.monotonic`, which a machine's processes share
    traced: bool = False  # if so, or if the dispatch is timed, StageReports follow


class CloseJob(Struct, tag=True):
    """Follows every SubmitJob, and cancels the job if it has not ended."""

    job_id: str


class EndJobChoice(Struct, tag=True):
    job_id: str
    choice: int


class RejectRooms(Struct, tag=True):
    """Prefill has rejected the request that named these rooms."""

    rooms: list[int]
    failure: Failed
    wait_seconds: float


class AdminCall(Struct, tag=True):
    number: int
    request: AdminRequest


class AdminReply(Struct, tag=True):
    number: int
    result: AdminResult


class HealthProbe(Struct, tag=True):
    """The engine process's command thread answers it with a HealthReply."""


class HealthReply(Struct, tag=True):
    overdue: bool  # the step in progress has taken far longer than it could need


class DownloadStatus(Struct, tag=True):
    active: bool


class EngineReady(Struct, tag=True):
    card: ModelCard
    transport: str | None
    bootstrap_port: int | None
    limits: SchedulerConfig
    idle_step_seconds: float = 0.0
    root_hash: bytes = b""
    window_pages: tuple[int, ...] = (0,)
    draft_commit: str | None = None  # of a draft model from the hub


class FatalError(Struct, tag=True):
    """The engine cannot start, or has lost a rank. It exits next."""

    reason: str


class EngineOutputs(Struct, tag=True):
    events: list[tuple[str, Event]]  # by job id
    load: EngineLoad
    cache: dict[int, bool] = {}  # by block key: whether a page was stored or evicted since the last message
    encoded_views: int = 0  # so far


class TierReport(Struct, tag=True):
    counts: dict[str, TierStats]
    cache: dict[int, bool]  # likewise, of chunks in the worker's own tiers


class StageReport(Struct, tag=True):
    job_id: str
    stages: bytes  # packed, or empty
    last: bool = False  # it answers the job's CloseJob


class AdapterReport(Struct, tag=True):
    adapters: dict[str, AdapterStatus]


class LoRASlotReport(Struct, tag=True):
    digests: list[str]
    filled: int  # how many of them were just loaded


class SlowPathReport(Struct, tag=True):
    kind: SlowPathKind
    detail: str


Command = SubmitJob | CloseJob | EndJobChoice | RejectRooms
_Reports = EngineOutputs | TierReport | StageReport | AdapterReport | LoRASlotReport | SlowPathReport
Message = DownloadStatus | EngineReady | FatalError | _Reports | AdminReply | HealthReply
