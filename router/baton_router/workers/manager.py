"""Keeps a connection to every discovered worker, and loads the tokenizers of the models that they serve."""

import asyncio
import time

import aiohttp
from msgspec import structs

from baton.api.model import ServedModel
from baton.config.spec import Role
from baton.protocol.wire import WorkerStatus
from baton.telemetry.request_context import current_context
from baton.utils.errors import RequestError
from baton.utils.fair_queue import TenantUsage
from baton_router.dispatch.admission import MAX_OPEN_REQUESTS, QUEUE_FULL
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.wakeup import Wakeup
from baton_router.workers.connection import WorkerConnection
from baton_router.workers.discovery import WorkerSource
from baton_router.workers.registry import SUSPENDED

DISCOVERY_SECONDS = 1.0
RECONNECT_SECONDS = 0.25


class WorkerManager:
    def __init__(self, sources: list[WorkerSource], http: aiohttp.ClientSession, dispatcher: Dispatcher) -> None:
        self.connections: dict[str, WorkerConnection] = {}  # by URL
        self.newest_model: ServedModel | None = None  # It outlasts its workers.
        self.waiting = TenantUsage()  # the requests that wait for a model
        self._sources, self._http, self._dispatcher, self._registry = sources, http, dispatcher, dispatcher.registry
        self._discovered: set[tuple[Role, str]] = set()
        self._models: dict[str, ServedModel] = {}  # by card digest, for as long as a worker serves them
        self._loading, self._changed, self._stopped = asyncio.Lock(), Wakeup(), False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for source in self._sources:  # Each has its own task, since a DNS name with no pods may be slow to fail.
                tasks.create_task(self._discover(source, tasks))

    def stop(self) -> None:
        self._stopped = True
        self._changed.set()

    def all_connected(self) -> bool:
        connected = {url for url, each in self.connections.items() if each.worker}
        return all(each.resolved and each.urls <= connected for each in self._sources)

    def model(self, name: str | None) -> ServedModel | None:
        """The model to tokenise a request for. In a rollout, the next decode worker's, if it has `name`."""
        decodes = list(self._registry.decodes_by_card().values())
        if len(decodes) < 2 or not (preferred := self._registry.next_decode()):
            return self._model_of(decodes[0]) if decodes else None
        if _has_name(model := self._longest_variant(preferred, decodes), name):
            return model
        served = self._registry.served_models()
        others = (self._longest_variant(it, decodes) for it in decodes if (it.fingerprint, it.files_digest) in served)
        return next((other for other in others if _has_name(other, name)), model)

    async def wait_for_model(self, name: str | None) -> ServedModel:
        owner, since, timeout = (current_context().tenant, object()), time.monotonic(), self._dispatcher.timeout
        if not self.waiting.allows(owner, 1, MAX_OPEN_REQUESTS):
            raise QUEUE_FULL.error()
        self.waiting.add(owner)
        try:
            while not (model := self.model(name)):
                if self._stopped:
                    raise RequestError("unavailable", "The router shut down before a worker was ready.")
                if (left := timeout.deadline(since, now := time.monotonic()) - now) <= 0:
                    cause = SUSPENDED if self._registry.suspended else "No decode worker is ready for this model."
                    raise timeout.explain(cause).error()
                await self._changed.sleep(left)
        finally:
            self.waiting.add(owner, -1)
        return model

    def _longest_variant(self, status: WorkerStatus, decodes: list[WorkerStatus]) -> ServedModel:
        """The worker's model, with the longest context that any worker has for it. Routing finds one that fits."""

        def identity(each: WorkerStatus) -> tuple[str, str, str]:
            return each.fingerprint, each.files_digest, self._models[each.card_digest].card.name

        variants = (each for each in [status, *decodes] if identity(each) == identity(status))
        return self._model_of(max(variants, key=lambda each: each.context_tokens))

    def _model_of(self, status: WorkerStatus) -> ServedModel:
        model = self._models[status.card_digest]
        model.adapters = self._registry.adapters(status.fingerprint)
        return model

    async def _discover(self, source: WorkerSource, tasks: asyncio.TaskGroup) -> None:
        while True:
            for url in await source.resolve() - self.connections.keys():
                self.connections[url] = WorkerConnection(url, source.role, self._http, self._dispatcher)
                tasks.create_task(self._keep_connected(self.connections[url]))
            self._discovered = {(each.role, url) for each in self._sources for url in each.urls}
            for url, connection in self.connections.items():
                if connection.worker:
                    self._registry.set_discovered(connection.worker, (connection.role, url) in self._discovered)
            await asyncio.sleep(DISCOVERY_SECONDS)

    async def _keep_connected(self, connection: WorkerConnection) -> None:
        while (connection.role, connection.url) in self._discovered:
            await connection.run(self._load_model, self._wake_waiting)
            await asyncio.sleep(RECONNECT_SECONDS)
        del self.connections[connection.url]

    async def _load_model(self, connection: WorkerConnection, status: WorkerStatus) -> None:
        """The tokenizer comes from the workers, so a router needs neither weights nor a hub token."""
        if status.role != "decode" or not status.ready or status.card_digest in self._models:
            return
        async with self._loading:
            if status.card_digest in self._models:
                return
            # The worker's weights may have changed again since that status.
            card = structs.replace(await connection.fetch_card(), fingerprint=status.fingerprint)
            if self.newest_model and structs.replace(self.newest_model.card, fingerprint=card.fingerprint) == card:
                model = self.newest_model.with_weights(card)
            else:
                model = await asyncio.to_thread(ServedModel, card)
            served = {worker.status.card_digest for worker in self._registry.workers}
            self._models = {digest: kept for digest, kept in self._models.items() if digest in served}
            self.newest_model = self._models[status.card_digest] = model

    def _wake_waiting(self) -> None:
        if self.waiting.total and self._registry.decodes_by_card():
            self._changed.set()


def _has_name(model: ServedModel, name: str | None) -> bool:
    return name is None or name == model.card.name or bool(name in model.adapters and model.adapters[name].digest)
