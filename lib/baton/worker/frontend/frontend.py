"""A worker's state as its clients see it: the API's backend, and the status that routers are sent."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from weakref import WeakSet

from msgspec import structs

from baton.api.model import ServedModel
from baton.config.settings import WorkerSettings
from baton.config.spec import Role
from baton.protocol.admin import AdminState, PoolState
from baton.protocol.job import Job, Output
from baton.protocol.wire import STATUS_INTERVAL_SECONDS, JobDispatch, WorkerStatus
from baton.telemetry.access_log import AccessLog
from baton.telemetry.request_context import ITLSamples
from baton.transfer.transports import rdma
from baton.utils.clock import active_timeout
from baton.utils.core_table import core_group
from baton.utils.errors import ModelReplacedError, RequestError
from baton.utils.queue_time import QueueTimeTracker
from baton.worker.frontend.cache_events import CacheSubscription
from baton.worker.frontend.direct_request import DirectRequest
from baton.worker.frontend.engine_client import Deliver, EngineClient
from baton.worker.frontend.validation import check_dispatch
from baton.worker.hub_revision_pins import HubRevisionPins, origin_of
from baton.worker.ipc import EngineReady

log = logging.getLogger(__name__)

_SHORTEST_STATUS_INTERVAL_SECONDS = 0.1
_CHANGE_SECONDS = 60  # that a direct client waits for a weight update, if no time-out is set


class Frontend:
    def __init__(self, role: Role, settings: WorkerSettings, engine: EngineClient, access_log: AccessLog) -> None:
        self.engine = engine
        self.itl_samples = ITLSamples()  # of its direct clients
        self._access_log = access_log
        self.started: EngineReady | None = None
        self.stuck = False
        self.role: Role = role
        self.settings = settings
        self.id = f"{role}-{secrets.token_hex(3)}"
        self.origin = origin_of(settings)
        self.pins = HubRevisionPins(settings)
        self.routers: dict[object, int] = {}  # by link: the latest generation that its router has drained for
        self.direct_requests = WeakSet[DirectRequest]()
        self.initial_fingerprint = ""
        self.given = self.state = AdminState()  # the latest that it was sent, and the one that it has applied
        self.paused = False  # It awaits an admin change, and takes only streams that resume from a lost worker.
        self.changing = False  # Its engine is applying that change, so it takes nothing.
        self._model: ServedModel | None = None
        self._loading_model = asyncio.Lock()
        self._card_digest = ""
        self._obstacle: str | None = None
        self.draining = False
        self._stopped = False
        self._changed = asyncio.Event()

    async def load(self) -> EngineReady:
        if self.settings.transport == "rdma" and self.settings.pool_token:
            await self._wait_for_rdma()
        started = await self.engine.start()
        if self.role == "decode":
            self._model = await asyncio.to_thread(ServedModel, started.card)
        self.started, self._card_digest = started, started.card.digest()
        self.initial_fingerprint = started.card.fingerprint
        self.notify_changed()
        return started

    async def _wait_for_rdma(self) -> None:
        """An RDMA port may come up after the pod has."""
        while obstacle := rdma.obstacle():
            if obstacle != self._obstacle:
                log.error("Not ready, since transport is rdma. %s", obstacle)
            self._obstacle = obstacle
            await asyncio.sleep(1)
        self._obstacle = None

    def sync_pool_state(self, stored: PoolState) -> None:
        if stored.version > self.pins.state.version:
            self.pins.state = stored
            self.set_desired_state(stored.admin.get(self.origin, self.given))
            self.notify_changed()

    def set_desired_state(self, state: AdminState) -> None:
        """The worker is not ready until it has applied this state."""
        if state.generation > self.given.generation:
            self.given = state

    def set_weights(self, fingerprint: str, root_hash: bytes) -> None:
        started = self.loaded()
        card = structs.replace(started.card, fingerprint=fingerprint)
        self.started, self._card_digest = structs.replace(started, card=card, root_hash=root_hash), card.digest()

    def drain(self) -> None:
        self.draining = True
        self.notify_changed()

    def stop(self) -> None:
        self._stopped = True
        self.engine.stop()
        self.drain()

    def notify_changed(self) -> None:
        self._changed.set()
        self._changed.clear()

    def ready(self) -> bool:
        if not self.started:
            return False
        self.pins.compare(self.started.card.commit, self.engine.adapters, self.started.draft_commit)
        inactive = self.paused or self.state.released or max(self.state.generation, 0) < self.given.generation
        return self.pins.confirmed and not (self.draining or self.stuck or inactive or self.pins.overruled_by)

    async def model(self, name: str | None = None, metadata_only: bool = False) -> ServedModel:
        if self.paused and not metadata_only:
            with suppress(TimeoutError):
                async with active_timeout(self.settings.queue_timeout_seconds or _CHANGE_SECONDS):
                    while self.paused:
                        await self._changed.wait()
        card = self.loaded().card
        if not self._model:
            async with self._loading_model:  # A prefill worker needs a tokenizer only behind SGLang's router.
                self._model = self._model or await asyncio.to_thread(ServedModel, card)
        if self._model.card is not card:
            self._model = self._model.with_weights(card)
        self._model.adapters = self.engine.adapters
        return self._model

    def loaded(self) -> EngineReady:
        if not self.started:
            raise RequestError("unavailable", self._obstacle or "The model is still loading.")
        return self.started

    def generate(self, job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        return self.generate_dispatch(JobDispatch(job=job), arrival)

    def generate_dispatch(self, dispatch: JobDispatch, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        if self.role == "prefill":
            raise RequestError("invalid_request", "A prefill worker writes no answers. Call the pool's router.")
        request = DirectRequest(dispatch, self.submit, self.engine.end_choice, self.itl_samples)
        self.direct_requests.add(request)
        recording = self._access_log.record(dispatch.job, lambda: self.id)
        return request.events(arrival, self.settings.queue_timeout_seconds, recording)

    def submit(self, dispatch: JobDispatch, deliver: Deliver) -> AbstractContextManager[None]:
        """The job runs on this worker until the block is left."""
        check_dispatch(dispatch, self.loaded().card, self.role)
        if self._stopped or (self.draining and not dispatch.job.begun):
            raise RequestError("unavailable", "This worker is shutting down.")
        if self.changing or (self.paused and not dispatch.job.begun):
            raise ModelReplacedError("unavailable", "This worker is changing its weights or its memory.")
        if self.state.released:
            raise RequestError("unavailable", f"The memory of {' and '.join(self.state.released)} is released.")
        if self.stuck:
            raise RequestError("unavailable", "This worker's engine is stuck.")
        return self.engine.submit(dispatch, deliver, self.id)

    async def send_statuses(self, cache: CacheSubscription, send: Callable[[WorkerStatus], Awaitable[None]]) -> None:
        while not self._stopped:
            status = self._status()
            await send(structs.replace(status, cache=cache.take()))
            await asyncio.sleep(_SHORTEST_STATUS_INTERVAL_SECONDS)
            if status == self._status() and not cache.has_events:
                with suppress(TimeoutError):
                    async with asyncio.timeout(STATUS_INTERVAL_SECONDS - _SHORTEST_STATUS_INTERVAL_SECONDS):
                        await self._changed.wait()

    def _status(self) -> WorkerStatus:
        status = WorkerStatus(
            id=self.id,
            role=self.role,
            revision=self.settings.revision,
            ready=self.ready(),
            stuck=self.stuck,
            downloading=self.engine.downloading,
            obstacle=self._obstacle,
            origin=self.origin,
            given=self.given,
            state=self.state,
            paused=self.paused,
            state_version=self.pins.version,
            load=self.engine.load,
            core_group=core_group(),
        )
        if not (started := self.started):
            return status
        return structs.replace(
            status,
            source=self.state.source or self.settings.model,
            commit=None if self.state.source else started.card.commit,
            unpinned=self.pins.unpinned,
            fingerprint=started.card.fingerprint,
            files_digest=started.card.files_digest,
            generates="generate" in started.card.tasks,
            card_digest=self._card_digest,
            context_tokens=started.card.context_tokens,
            bootstrap_port=started.bootstrap_port,
            streams=self.engine.local_choices if self.role == "prefill" else None,
            idle_step_seconds=started.idle_step_seconds,
            transfer_path=self.engine.transfers.path,
            transfer_bytes_per_second=self.engine.transfers.bytes_per_second,
            page_size=started.limits.page_size,
            window_pages=started.window_pages,
            max_requests=started.limits.requests,
            batch_tokens=started.limits.batch_tokens,
            root_hash=started.root_hash,
            adapters=self.pins.adapters,
            slots=self.engine.slots,
            slow_paths=self.engine.slow_paths,
        )
