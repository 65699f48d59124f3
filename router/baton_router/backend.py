"""The API's back end in a router: the clock and the waiting around the dispatcher."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator

from baton.api.model import ServedModel
from baton.config.settings import RouterSettings
from baton.protocol.job import Failed, Job, KVTransferred, Output, PrefilledLocally, StageTimings, Tokens
from baton.telemetry.access_log import AccessLog
from baton.telemetry.request_context import current_context
from baton.utils.arrival import Arrival
from baton.utils.errors import ModelReplacedError
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.status.recent_requests import RecentRequests
from baton_router.workers.manager import WorkerManager

log = logging.getLogger(__name__)


class RouterBackend:
    def __init__(
        self,
        dispatcher: Dispatcher,
        fleet: WorkerManager,
        journal: AccessLog,
        recent: RecentRequests,
        settings: RouterSettings,
    ) -> None:
        self.arrivals = 0
        self._draining = False
        self._dispatcher = dispatcher
        self._fleet = fleet
        self._journal = journal
        self._recent = recent
        self._settings = settings

    async def keep_time(self) -> None:
        said = ""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._dispatcher.tick(time.monotonic())
            if (mismatch := self._dispatcher.registry.mismatch()) and mismatch != said:
                log.warning("No pair can be made. %s", mismatch)
            said = mismatch

    def drain(self) -> None:
        self._draining = True

    def ready(self) -> bool:
        return not self._draining and (self._dispatcher.ready() or self._expects_workers())

    def _expects_workers(self) -> bool:
        """A Service must go on leading here, or nobody could wake or resume them."""
        return self._settings.wait_for_workers or self._dispatcher.registry.resting

    async def model(self, name: str | None = None, or_last: bool = False) -> ServedModel:
        model = self._fleet.model(name)
        if not model and or_last and self._expects_workers():
            model = self._fleet.newest_model
        return model or await self._fleet.wait_for_model(name)

    async def generate(self, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        self.arrivals += 1
        request = self._dispatcher.submit(job, arrival, time.monotonic(), self._recent.itinerary_of(current_context()))
        events = request.events
        try:
            with self._journal.record(job, request.describe_route) as entry:
                while events or not (job.ended and job.finished):
                    if not events:
                        if request.paused:
                            self._dispatcher.resume(request, time.monotonic())
                            continue
                        await events.arrival()
                    event = events.popleft()
                    if type(event) is Tokens and entry.answer_tokens and not event.finish:  # nearly every event
                        entry.answer_tokens += len(event.tokens)
                        yield event
                        continue
                    if isinstance(event, Failed):
                        raise ModelReplacedError(event.code, event.message) if request.outdated else event.error()
                    entry.note(event)
                    if not isinstance(event, (KVTransferred, PrefilledLocally, StageTimings)):
                        yield event
        finally:
            self._dispatcher.cancel(request, time.monotonic())
