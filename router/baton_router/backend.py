"""The API's `Backend` in a router. It connects the dispatcher, which has no clock and no I/O, to asyncio."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.api.model import ServedModel
from baton.api.resumable_request import Serving, stream_outputs
from baton.protocol.job import Job, Output
from baton.telemetry.access_log import AccessLog
from baton.telemetry.request_context import current_context
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.status.recent_requests import RecentRequests
from baton_router.workers.manager import WorkerManager

log = logging.getLogger(__name__)


@dataclass
class RouterBackend:
    dispatcher: Dispatcher
    manager: WorkerManager
    access_log: AccessLog
    recent: RecentRequests
    arrivals: int = 0
    draining: bool = False

    async def tick_forever(self) -> None:
        logged = ""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.dispatcher.tick(time.monotonic())
            if (mismatch := self.dispatcher.registry.describe_mismatch()) and mismatch != logged:
                log.warning("No pair can be made. %s", mismatch)
            logged = mismatch

    def ready(self) -> bool:
        return not self.draining and (self.dispatcher.registry.ready() or self._expects_workers())

    async def model(self, name: str | None = None, metadata_only: bool = False) -> ServedModel:
        model = self.manager.model(name)
        if not model and metadata_only and self._expects_workers():
            model = self.manager.newest_model
        return model or await self.manager.wait_for_model(name)

    def generate(self, job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        return stream_outputs(self._serve(job, arrival))

    @contextmanager
    def _serve(self, job: Job, arrival: QueueTimeTracker) -> Iterator[Serving]:
        self.arrivals += 1
        request = self.dispatcher.submit(job, arrival, time.monotonic(), self.recent.trace_of(current_context()))
        try:
            with self.access_log.record(job, request.describe_route) as entry:
                yield request, entry, lambda: self.dispatcher.resume(request, time.monotonic())
        finally:
            self.dispatcher.cancel(request, time.monotonic())

    def _expects_workers(self) -> bool:
        """With workers scaled to zero or suspended, traffic must still reach the router, or nothing wakes them."""
        return self.dispatcher.registry.policy.waits_for_workers or self.dispatcher.registry.suspended
