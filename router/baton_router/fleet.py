"""Keeps a link to every worker that is listed, and the models that they serve."""

import asyncio

import aiohttp

from baton.api.model import ServedModel
from baton.core.errors import RequestError
from baton.core.wire import WorkerStatus
from baton_router.discovery import Source
from baton_router.dispatcher import MAX_WAITING, Dispatcher
from baton_router.worker import Worker

DISCOVERY_SECONDS = 1.0
RECONNECT_SECONDS = 0.25


class Fleet:
    def __init__(self, sources: list[Source], http: aiohttp.ClientSession, dispatcher: Dispatcher) -> None:
        self.workers: dict[str, Worker] = {}  # by URL
        self._sources = sources
        self._http = http
        self._dispatcher = dispatcher
        self._listed: set[str] = set()
        self._models: dict[str, ServedModel] = {}  # by card digest, for as long as a worker serves them
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()
        self._waiting = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as watchers:
            while True:
                roles = {url: source.role for source in self._sources for url in await source.urls()}
                for url in roles.keys() - self.workers.keys():
                    self.workers[url] = Worker(url, roles[url], self._http, self._dispatcher)
                    watchers.create_task(self._follow(self.workers[url]))
                self._listed = {url for url, worker in self.workers.items() if roles.get(url) == worker.role}
                for url, worker in self.workers.items():
                    if worker.member:
                        worker.member.listed = url in self._listed
                await asyncio.sleep(DISCOVERY_SECONDS)

    async def model(self, seconds: float) -> ServedModel:
        """That of the decode worker which is next in turn, once there is one."""
        if status := self._next_decode():
            return self._models[status.card_digest]
        if self._waiting >= MAX_WAITING:
            raise RequestError("overloaded", f"{MAX_WAITING} requests are already waiting for a worker.")
        self._waiting += 1
        try:
            async with asyncio.timeout(seconds):
                while not (status := self._next_decode()):
                    await self._changed.wait()
        except TimeoutError:
            raise RequestError("unavailable", "No decode worker is ready for this model.") from None
        finally:
            self._waiting -= 1
        return self._models[status.card_digest]

    def _next_decode(self) -> WorkerStatus | None:
        pair = self._dispatcher.likely_pair()
        return pair.decode.status if pair else None

    async def _follow(self, worker: Worker) -> None:
        while worker.url in self._listed:
            await worker.watch(self._fetch_model, self._announce)
            await asyncio.sleep(RECONNECT_SECONDS)
        del self.workers[worker.url]

    async def _fetch_model(self, worker: Worker, status: WorkerStatus) -> None:
        """The tokenizer comes from the workers, so a router needs neither weights nor a hub token."""
        if status.role != "decode" or not status.ready or status.card_digest in self._models:
            return
        async with self._loading:
            if status.card_digest not in self._models:
                model = await asyncio.to_thread(ServedModel, await worker.card())
                served = {member.status.card_digest for member in self._dispatcher.roster.members}
                self._models = {digest: kept for digest, kept in self._models.items() if digest in served}
                self._models[status.card_digest] = model

    def _announce(self) -> None:
        if self._waiting and self._next_decode():
            self._changed.set()
            self._changed.clear()
