"""Every worker that the router knows, and the models that they serve."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp

from baton.api.model import ServedModel
from baton.core.errors import RequestError
from baton.core.wire import WorkerStatus
from baton_router.discovery import Source
from baton_router.pairing import Candidate, Pair, choose_pair
from baton_router.worker import Worker

DISCOVERY_SECONDS = 1.0
RECONNECT_SECONDS = 0.25
MAX_WAITING = 4096  # requests that wait for a worker to be ready


class Fleet:
    def __init__(self, sources: list[Source], http: aiohttp.ClientSession) -> None:
        self.workers: dict[str, Worker] = {}  # by URL
        self._sources = sources
        self._http = http
        self._models: dict[str, ServedModel] = {}  # by card digest, for as long as a worker serves them
        self._loading = asyncio.Lock()
        self._changed = asyncio.Event()
        self._choices = itertools.count(1)
        self._owed: Counter[Worker] = Counter()
        self._waiting = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as watchers:
            while True:
                listed = {url: source.role for source in self._sources for url in await source.urls()}
                for url, worker in self.workers.items():
                    worker.listed = listed.get(url) == worker.role
                for url in listed.keys() - self.workers.keys():
                    self.workers[url] = Worker(url, listed[url], self._http)
                    watchers.create_task(self._follow(self.workers[url]))
                await asyncio.sleep(DISCOVERY_SECONDS)

    def pair(self, needs_prefill: bool, fingerprint: str | None = None) -> Pair[Worker] | None:
        candidates = [
            Candidate(worker, worker.status, len(worker.calls), worker.last_chosen, self._owed[worker])
            for worker in self.workers.values()
            if worker.ready and worker.status
        ]
        return choose_pair(candidates, needs_prefill, fingerprint)

    async def wait_for_pair(self, deadline: float, needs_prefill: bool, fingerprint: str | None = None) -> Pair[Worker]:
        while not (pair := self.pair(needs_prefill, fingerprint)):
            if self._waiting >= MAX_WAITING or asyncio.get_running_loop().time() >= deadline:
                missing = "prefill" if self.pair(False, fingerprint) else "decode"
                raise RequestError("unavailable", f"No {missing} worker is ready for this model.")
            self._waiting += 1
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await self._changed.wait()
            finally:
                self._waiting -= 1
        return pair

    @contextmanager
    def owing(self, worker: Worker, tokens: int) -> Iterator[None]:
        """Count a prompt against the worker that is to read it."""
        self._owed[worker] += tokens
        try:
            yield
        finally:
            self._owed[worker] -= tokens
            if not self._owed[worker]:
                del self._owed[worker]

    def mark_chosen(self, worker: Worker) -> None:
        worker.last_chosen = next(self._choices)

    def model(self, status: WorkerStatus) -> ServedModel:
        return self._models[status.card_digest]

    async def _follow(self, worker: Worker) -> None:
        while worker.listed:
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
                served = {other.status.card_digest for other in self.workers.values() if other.status}
                self._models = {digest: kept for digest, kept in self._models.items() if digest in served}
                self._models[status.card_digest] = model

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()
