"""The frontend's client of the engine process."""

import asyncio
import itertools
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opentelemetry.trace import SpanKind

from baton.config.settings import WorkerSettings
from baton.engine.kv_cache.tiers.base import TierStats
from baton.protocol.admin import AdminRequest, AdminResult
from baton.protocol.job import Admitted, Event, Failed, Job, KVTransferred, RequestLabel, StageTimings, Tokens
from baton.protocol.wire import AdapterStatus, EngineLoad, JobDispatch
from baton.telemetry.logs import log_extra
from baton.telemetry.request_context import REQUEST_CONTEXT
from baton.telemetry.tracing import Tracer
from baton.utils.errors import BatonError, RequestError, process_ended
from baton.utils.fair_queue import TenantUsage
from baton.utils.framing import FrameReader, frame
from baton.worker import ipc
from baton.worker.frontend.cache_events import CacheMirror
from baton.worker.frontend.job_spans import JobSpan
from baton.worker.frontend.metrics import TransferStats

log = logging.getLogger(__name__)

MAX_CHOICES_HELD = 16384  # running and waiting, from routers and direct clients together, by `worker_weight`

Deliver = Callable[[Event], None]

_messages = FrameReader[ipc.Message](ipc.Message)


class EngineClient:
    def __init__(self, module: str, settings: WorkerSettings, tracer: Tracer | None = None) -> None:
        """Starts `module` as the engine process."""
        self.tracer = tracer
        self.load = EngineLoad()
        self.transfers = TransferStats()
        self.cache = CacheMirror()
        self.tiers: dict[str, TierStats] = {}
        self.adapters: dict[str, AdapterStatus] = {}
        self.slots: list[str] = []
        self.slot_fills = 0
        self.slow_paths: dict[str, str] = {}  # replaced and never mutated, since statuses hold it
        self.encoded_views = 0
        self.downloading = False
        self.local_choices = 0  # of the jobs that have no room
        self.missed_probes = 0  # since the engine last answered one in time
        self._choices = TenantUsage()
        self._settings = settings
        self._streams: dict[str, Deliver] = {}
        self._labels: dict[str, RequestLabel | None] = {}  # of the same jobs
        # Where a job's stages go, by job id, until the engine has answered the job's CloseJob.
        self._timed_streams: dict[str, Deliver] = {}
        self._spans: dict[str, JobSpan] = {}
        self._admin_calls: dict[int, asyncio.Future[AdminResult]] = {}
        self._numbers = itertools.count()
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the frontend, which decides when both end.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def jobs(self) -> int:
        return len(self._streams)

    async def start(self) -> ipc.EngineReady:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        token = self._settings.required_pool_token() if self._settings.pool_token else None
        self._send(ipc.StartEngine(self._settings.model_dump_json(), token))
        while not isinstance(message := await self._receive(), ipc.EngineReady):
            self._handle(message)
        return message

    async def relay_outputs(self, on_change: Callable[[], None]) -> None:
        """Passes the engine's events to their streams. It ends only by raising, when the engine has died."""
        while True:
            self._handle(message := await self._receive())
            if not isinstance(message, (ipc.HealthReply, ipc.StageReport)):
                on_change()

    @contextmanager
    def submit(self, dispatch: JobDispatch, deliver: Deliver, worker: str) -> Iterator[None]:
        """Leaving the block cancels a job that has not ended. A timed job may still get Admitted and StageTimings."""
        job_id, weight = dispatch.job.id, dispatch.job.worker_weight
        if job_id in self._streams:
            raise RequestError("invalid_request", "A job with this id is already running.", "id")
        owner = dispatch.job.owner
        if not self._choices.allows(owner, weight, MAX_CHOICES_HELD):
            raise RequestError("overloaded", "The sender has used up its share of this worker's queue.")
        span = self._span_of(dispatch.job, worker, received := time.monotonic())
        self._send(ipc.SubmitJob(dispatch, received, traced=span is not None))
        self._streams[job_id], self._labels[job_id] = deliver, dispatch.job.label
        if dispatch.timed:
            self._timed_streams[job_id] = deliver
        if span:
            self._spans[job_id] = span
        self._choices.add(owner, weight)
        local_choices = len(dispatch.job.choices) if dispatch.bootstrap_room is None else 0
        self.local_choices += local_choices
        try:
            yield
        finally:
            del self._streams[job_id], self._labels[job_id]
            self._choices.add(owner, -weight)
            self.local_choices -= local_choices
            self._send(ipc.CloseJob(job_id))

    def end_choice(self, job_id: str, choice: int) -> None:
        if job_id in self._streams:
            self._send(ipc.EndJobChoice(job_id, choice))

    def reject_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._send(ipc.RejectRooms(rooms, failure, wait_seconds))

    def call_admin(self, request: AdminRequest) -> asyncio.Future[AdminResult]:
        result = self._admin_calls[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._send(ipc.AdminCall(number, request))
        return result

    def probe(self) -> None:
        self.missed_probes += 1
        self._send(ipc.HealthProbe())

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for deliver in list(self._streams.values()):
            deliver(Failed("worker_lost", "The worker has stopped."))
        for number in list(self._admin_calls):
            self._handle(ipc.AdminReply(number, AdminResult(refusal="The worker has stopped.", busy=True)))

    def _handle(self, message: ipc.Message) -> None:
        match message:
            case ipc.EngineOutputs():
                self._deliver_outputs(message)
            case ipc.StageReport():
                self._deliver_stages(message)
            case ipc.TierReport(counts, cache_events):
                self.tiers = counts
                self.cache.apply(cache_events)
            case ipc.HealthReply(overdue=False):
                self.missed_probes = 0
            case ipc.DownloadStatus(active):
                self.downloading = active
            case ipc.AdapterReport(adapters):
                self.adapters = adapters
            case ipc.LoRASlotReport(digests, filled):
                self.slots, self.slot_fills = digests, self.slot_fills + filled
            case ipc.SlowPathReport(kind, detail):
                self.slow_paths = self.slow_paths | {kind: detail}
            case ipc.AdminReply(number, result) if not (call := self._admin_calls.pop(number)).done():
                call.set_result(result)
            case ipc.FatalError(reason):
                raise BatonError(reason)

    def _deliver_outputs(self, outputs: ipc.EngineOutputs) -> None:
        if outputs.cache:
            self.cache.apply(outputs.cache)
        self.load, self.encoded_views = outputs.load, outputs.encoded_views
        for job_id, event in outputs.events:
            if type(event) is not Tokens:
                self._observe(job_id, event)
            if deliver := self._streams.get(job_id):
                deliver(event)
            elif isinstance(event, Admitted) and (deliver := self._timed_streams.get(job_id)):
                deliver(event)  # A short prompt's KV can reach decode, and the router close the job, before this.

    def _span_of(self, job: Job, worker: str, now: float) -> JobSpan | None:
        """A worker never starts a trace for a router's job, since the router has made the sampling decision."""
        if not self.tracer or not job.label or not job.label.traceparent:
            return None
        span = self.tracer.start("job", job.label, now, SpanKind.INTERNAL if REQUEST_CONTEXT.get() else SpanKind.SERVER)
        attributes = {"baton.worker": worker, "baton.request_id": job.label.request_id}
        return JobSpan(span, now, attributes) if span.sampled else None

    def _deliver_stages(self, report: ipc.StageReport) -> None:
        if report.stages and (deliver := self._timed_streams.get(report.job_id)):
            deliver(StageTimings(report.stages))
        if span := self._spans.get(report.job_id):
            span.add(report.stages)
        if report.last:
            self._timed_streams.pop(report.job_id, None)
            if span:
                self._spans.pop(report.job_id).end(time.monotonic())

    def _observe(self, job_id: str, event: Event) -> None:
        if isinstance(event, KVTransferred):
            self._count_transfer(event)
        if job_id not in self._labels:
            return
        if isinstance(event, Failed):  # whose message may quote the request
            log.debug("Job %s: failed with %s", job_id, event.code, extra=log_extra(self._labels[job_id]))
            self.transfers.failed += event.code in ("transfer_failed", "worker_lost")
            if span := self._spans.get(job_id):
                span.error = event.code
        elif isinstance(event, (Admitted, KVTransferred)):
            log.debug("Job %s: %r", job_id, event, extra=log_extra(self._labels[job_id]))

    def _count_transfer(self, transfer: KVTransferred) -> None:
        before = self.transfers.path
        self.transfers.add(transfer)
        if (path := self.transfers.path) != before:
            fell_back = path == "tcp" and self._settings.transport == "rdma"
            log.log(logging.WARNING if fell_back else logging.INFO, "KV crosses by %s", path)

    def _send(self, message: ipc.StartEngine | ipc.Command | ipc.AdminCall | ipc.HealthProbe) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    async def _receive(self) -> ipc.Message:
        try:
            return await _messages.read(self._reader)
        except (EOFError, ConnectionError):
            status = await asyncio.to_thread(self._process.wait)
            raise process_ended("The engine process", status) from None
