"""Keeps a link to every worker that is listed, and the models that they serve."""

import asyncio
import time
from contextlib import suppress

import aiohttp
from msgspec import structs

from baton.api.model import ServedModel
from baton.config.spec import Role
from baton.protocol.job import Failed
from baton.protocol.wire import WorkerStatus
from baton.telemetry.request_context import current_context
from baton.utils.errors import RequestError
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import MAX_OPEN_REQUESTS, TOO_MANY
from baton_router.workers.connection import WorkerConnection
from baton_router.workers.discovery import WorkerSource
from baton_router.workers.registry import RESTING

DISCOVERY_SECONDS = 1.0
RECONNECT_SECONDS = 0.25


class WorkerManager:
    def __init__(self, sources: list[WorkerSource], http: aiohttp.ClientSession, dispatcher: Dispatcher) -> None:
        self.workers: dict[str, WorkerConnection] = {}  # by URL
        self.newest_model: ServedModel | None = None  # it outlasts its workers
        self._sources = sources
        self._http = http
        self._dispatcher = dispatcher
        self._listed: set[tuple[Role, str]] = set()
        self._models: dict[str, ServedModel] = {}  # by card digest, for as long as a worker serves them
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()
        self._stopped = False
        self._waiting = TenantUsage()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for source in self._sources:  # each by itself, since a name with no pods may be slow to fail
                tasks.create_task(self._discover(source, tasks))

    @property
    def waiting(self) -> int:
        """Requests that wait for a model."""
        return self._waiting.total

    def model(self, name: str | None) -> ServedModel | None:
        """That of the decode worker which is next in turn. In a rollout, only some workers may serve the name."""
        if status := self._dispatcher.registry.uniform_decode_status():
            return self._model_of(status)
        if not (pair := self._dispatcher.likely_pair()):
            return None
        model = self._model_of(self._longest_context_peer(pair.decode.status))
        if _answers_to(model, name):
            return model
        others = (self._model_of(self._longest_context_peer(each)) for each in self._dispatcher.servable_decodes())
        return next((other for other in others if _answers_to(other, name)), model)

    def stop(self) -> None:
        self._stopped = True
        self._changed.set()

    async def wait_for_model(self, name: str | None) -> ServedModel:
        owner, since, timeout = (current_context().owner, object()), time.monotonic(), self._dispatcher.timeout
        if not self._waiting.allows(owner, 1, MAX_OPEN_REQUESTS):
            raise TOO_MANY.error()
        self._waiting.add(owner)
        try:
            while not (model := self.model(name)):
                if self._stopped:
                    raise RequestError("unavailable", "The router shut down before a worker was ready.")
                if (left := timeout.deadline(since, now := time.monotonic()) - now) <= 0:
                    cause = (
                        RESTING if self._dispatcher.registry.resting else "No decode worker is ready for this model."
                    )
                    raise timeout.explained(Failed("unavailable", cause)).error()
                with suppress(TimeoutError):
                    async with asyncio.timeout(left):
                        await self._changed.wait()
        finally:
            self._waiting.add(owner, -1)
        return model

    def _longest_context_peer(self, status: WorkerStatus) -> WorkerStatus:
        """The worker with the longest context that serves the same model. The dispatcher finds one that a job fits."""
        registry = self._dispatcher.registry
        if status.context_tokens >= registry.longest_context("decode", status.fingerprint):
            return status
        model = self._identity(status)
        ready = (each.status for each in registry.members if each.ready and each.status.role == "decode")
        return max((each for each in ready if self._identity(each) == model), key=lambda each: each.context_tokens)

    def _identity(self, status: WorkerStatus) -> tuple[str, str, str]:
        return status.fingerprint, status.files_digest, self._models[status.card_digest].card.name

    def _model_of(self, status: WorkerStatus) -> ServedModel:
        model = self._models[status.card_digest]
        model.adapters = self._dispatcher.adapters(status.fingerprint)
        return model

    async def _discover(self, source: WorkerSource, tasks: asyncio.TaskGroup) -> None:
        while True:
            for url in await source.look_up() - self.workers.keys():
                self.workers[url] = WorkerConnection(url, source.role, self._http, self._dispatcher)
                tasks.create_task(self._follow(self.workers[url]))
            self._listed = {(each.role, url) for each in self._sources for url in each.urls}
            for url, worker in self.workers.items():
                if worker.member:
                    worker.member.listed = (worker.role, url) in self._listed
            await asyncio.sleep(DISCOVERY_SECONDS)

    async def _follow(self, worker: WorkerConnection) -> None:
        while (worker.role, worker.url) in self._listed:
            await worker.watch(self._fetch_model, self._announce)
            await asyncio.sleep(RECONNECT_SECONDS)
        del self.workers[worker.url]

    async def _fetch_model(self, worker: WorkerConnection, status: WorkerStatus) -> None:
        """The tokenizer comes from the workers, so a router needs neither weights nor a hub token."""
        if status.role != "decode" or not status.ready or status.card_digest in self._models:
            return
        async with self._loading:
            if status.card_digest not in self._models:
                model = await self._new_model(worker, status)
                served = {member.status.card_digest for member in self._dispatcher.registry.members}
                self._models = {digest: kept for digest, kept in self._models.items() if digest in served}
                self.newest_model = self._models[status.card_digest] = model

    async def _new_model(self, worker: WorkerConnection, status: WorkerStatus) -> ServedModel:
        # Its weights may have changed again since that status.
        card, newest = structs.replace(await worker.card(), fingerprint=status.fingerprint), self.newest_model
        if newest and structs.replace(newest.card, fingerprint=card.fingerprint) == card:
            return newest.with_weights(card)
        return await asyncio.to_thread(ServedModel, card)

    def _announce(self) -> None:
        if self.waiting and self._dispatcher.likely_pair():
            self._changed.set()
            self._changed.clear()


def _answers_to(model: ServedModel, name: str | None) -> bool:
    return name is None or name == model.card.name or bool(name in model.adapters and model.adapters[name].digest)
