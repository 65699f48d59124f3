"""The front's handle on the engine process."""

import asyncio
import itertools
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.config.settings import WorkerSettings
from baton.engine.kv_cache.tiers.tier import TierCounts
from baton.protocol.admin import AdminRequest, AdminResult
from baton.protocol.job import Admitted, Event, Failed, Job, KVTransferred, RequestLabel, StageTimings, Tokens
from baton.protocol.wire import AdapterStatus, Dispatch, EngineLoad
from baton.telemetry.logs import log_extra
from baton.telemetry.request_context import REQUEST_CONTEXT
from baton.telemetry.tracing import Tracer
from baton.utils.errors import BatonError, RequestError, process_ended
from baton.utils.fair_queue import TenantUsage
from baton.utils.framing import FrameReader, frame
from baton.worker.frontend.cache_events import CacheMirror
from baton.worker.frontend.job_spans import JobSpan
from baton.worker.frontend.transfer_stats import TransferStats
from baton.worker.ipc import (
    AdapterReport,
    AdminCall,
    AdminReply,
    Close,
    CloseRooms,
    Command,
    Downloading,
    EndChoice,
    EngineOutputs,
    FatalError,
    HealthProbe,
    HealthReply,
    Message,
    SlotReport,
    StageReport,
    Start,
    Started,
    Submit,
    TierReport,
)

log = logging.getLogger(__name__)

MAX_CHOICES_HELD = 16384  # running and waiting, of all routers and of its own clients, by `worker_weight`

Deliver = Callable[[Event], None]

_messages = FrameReader[Message](Message)


@dataclass(slots=True)
class _Timing:
    """Who wants a job's stages."""

    deliver: Deliver | None
    span: JobSpan | None


class EngineClient:
    def __init__(self, module: str, settings: WorkerSettings) -> None:
        """Start `module` as the engine process."""
        self.tracer: Tracer | None = None
        self.load = EngineLoad()
        self.traffic = TransferStats()
        self.cache = CacheMirror()
        self.tiers: dict[str, TierCounts] = {}
        self.adapters: dict[str, AdapterStatus] = {}
        self.slots: list[str] = []
        self.slot_fills = 0
        self.encoded_views = 0
        self.downloading = False
        self.missed_probes = 0  # since it last showed that it makes progress
        self._choices = TenantUsage()
        self._settings = settings
        self._streams: dict[str, Deliver] = {}
        self._labels: dict[str, RequestLabel | None] = {}  # of the same jobs
        self._timings: dict[str, _Timing] = {}  # by job id, until the engine has answered the job's Close
        self._asked: dict[int, asyncio.Future[AdminResult]] = {}
        self._numbers = itertools.count()
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the front, which decides when both end.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def jobs(self) -> int:
        return len(self._streams)

    async def start(self) -> Started:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        token = self._settings.required_pool_token() if self._settings.pool_token else None
        self._send(Start(self._settings.model_dump_json(), token))
        while isinstance(message := await self._receive(), (Downloading, AdapterReport)):
            self._note(message)
        if isinstance(message, FatalError):
            raise BatonError(message.reason)
        assert isinstance(message, Started)
        return message

    async def relay(self, changed: Callable[[], None]) -> None:
        """Pass the engine's events to their streams. It ends only by raising, when the engine has died."""
        while True:
            report = await self._receive()
            if isinstance(report, HealthReply):
                if not report.overdue:
                    self.missed_probes = 0
                continue
            if isinstance(report, StageReport):
                self._pass_on(report)
                continue
            if not isinstance(report, (EngineOutputs, TierReport)):
                self._note(report)
                changed()
                continue
            if report.cache:
                self.cache.apply(report.cache)
            if isinstance(report, TierReport):
                self.tiers = report.counts
                changed()
                continue
            self.load, self.encoded_views = report.load, report.encoded_views
            for job_id, event in report.events:
                if type(event) is not Tokens:
                    self._observe(job_id, event)
                if deliver := self._streams.get(job_id):
                    deliver(event)
            changed()

    @contextmanager
    def submit(self, dispatch: Dispatch, deliver: Deliver, worker: str) -> Iterator[None]:
        """Leaving the block cancels the job, if it has not ended. Only StageTimings events may follow."""
        job_id, weight = dispatch.job.id, dispatch.job.worker_weight
        if job_id in self._streams:
            raise RequestError("invalid_request", "A job with this id is already running.", "id")
        owner = dispatch.job.owner
        if not self._choices.allows(owner, weight, MAX_CHOICES_HELD):
            message = "The sender has used up its share of this worker's queue."
            raise RequestError("overloaded", message)
        span = self._span_of(dispatch.job, worker, received := time.monotonic())
        self._send(Submit(dispatch, received, traced=span is not None))
        self._streams[job_id], self._labels[job_id] = deliver, dispatch.job.label
        if dispatch.timed or span:
            self._timings[job_id] = _Timing(deliver if dispatch.timed else None, span)
        self._choices.add(owner, weight)
        try:
            yield
        finally:
            del self._streams[job_id], self._labels[job_id]
            self._choices.add(owner, -weight)
            self._send(Close(job_id))

    def end_choice(self, job_id: str, choice: int) -> None:
        if job_id in self._streams:
            self._send(EndChoice(job_id, choice))

    def close_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._send(CloseRooms(rooms, failure, wait_seconds))

    def ask(self, errand: AdminRequest) -> asyncio.Future[AdminResult]:
        outcome = self._asked[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._send(AdminCall(number, errand))
        return outcome

    def probe(self) -> None:
        self.missed_probes += 1
        self._send(HealthProbe())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for deliver in list(self._streams.values()):
            deliver(Failed("worker_lost", "The worker has stopped."))
        for number in list(self._asked):
            self._note(AdminReply(number, AdminResult(refusal="The worker has stopped.", busy=True)))

    def _note(self, message: Message) -> None:
        if isinstance(message, Downloading):
            self.downloading = message.active
        elif isinstance(message, AdapterReport):
            self.adapters = message.adapters
        elif isinstance(message, SlotReport):
            self.slots, self.slot_fills = message.digests, self.slot_fills + message.filled
        elif isinstance(message, AdminReply):
            if not (outcome := self._asked.pop(message.number)).done():
                outcome.set_result(message.outcome)
        elif isinstance(message, FatalError):
            raise BatonError(message.reason)

    def _span_of(self, job: Job, worker: str, now: float) -> JobSpan | None:
        """A worker begins no trace for a router, which has decided whether there is to be one."""
        if not self.tracer or not job.label or not job.label.traceparent:
            return None
        span = self.tracer.start("job", job.label, now, "internal" if REQUEST_CONTEXT.get() else "server")
        attributes = {"baton.worker": worker, "baton.request_id": job.label.request_id}
        return JobSpan(span, now, attributes) if span.sampled else None

    def _pass_on(self, report: StageReport) -> None:
        if not (timing := self._timings.get(report.job_id)):
            return
        if timing.deliver and report.stages:
            timing.deliver(StageTimings(report.stages))
        if timing.span:
            timing.span.add(report.stages)
        if report.last:
            del self._timings[report.job_id]
            if timing.span:
                timing.span.end(time.monotonic())

    def _observe(self, job_id: str, event: Event) -> None:
        if isinstance(event, KVTransferred):
            self._count(event)
        if job_id not in self._labels:
            return
        if isinstance(event, Failed):  # whose message may quote the request
            log.debug("Job %s: failed with %s", job_id, event.code, extra=log_extra(self._labels[job_id]))
            self.traffic.failed += event.code in ("transfer_failed", "worker_lost")
            if (timing := self._timings.get(job_id)) and timing.span:
                timing.span.error = event.code
        elif isinstance(event, (Admitted, KVTransferred)):
            log.debug("Job %s: %r", job_id, event, extra=log_extra(self._labels[job_id]))

    def _count(self, handover: KVTransferred) -> None:
        before = self.traffic.path
        self.traffic.add(handover)
        if (path := self.traffic.path) != before:
            fell_back = path == "tcp" and self._settings.transport == "rdma"
            log.log(logging.WARNING if fell_back else logging.INFO, "KV crosses by %s", path)

    def _send(self, message: Start | Command | AdminCall | HealthProbe) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def _receive(self) -> Message:
        try:
            return await _messages.read(self._reader)
        except (EOFError, ConnectionError):
            status = await asyncio.to_thread(self._process.wait)
            raise process_ended("The engine process", status) from None
