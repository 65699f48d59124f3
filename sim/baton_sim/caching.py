"""Workers as queues with real prefix caches, behind the real dispatcher and its index.

A worker reads one prompt after another at a fixed rate, and a colocated one then holds its pages for the answer.
Prefill workers hand over to one decode worker that has no limits and no cache.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.core.arrival import Arrival
from baton.core.hashing import chain, page_key
from baton.core.job import Admitted, Event, HandedOver, Job, Tokens
from baton.core.spec import Role
from baton.core.wire import CacheNews, Close, Dispatch, EndChoice, Load, WorkerStatus
from baton.engine.pages import Lease, PagePool
from baton_router.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.placement import Policy
from baton_router.request import Member
from baton_sim.clock import Clock, Thread

ROOT = b"root"
STATUS_SECONDS = 0.1


class Prompt(NamedTuple):
    at: float
    tokens: list[int]
    answer: int


@dataclass(frozen=True)
class Shape:
    role: Role  # of the workers with caches
    workers: int
    pages: int  # of each
    page_size: int
    tokens_per_second: float
    step_seconds: float


@dataclass
class Outcome:
    tokens: int = 0
    hits: int = 0
    first_tokens: list[float] = field(default_factory=list)  # in seconds


class CachingPool:
    def __init__(self, shape: Shape, round_robin: bool = False) -> None:
        self.shape, self.outcome, self.clock = shape, Outcome(), Clock()
        self.thread = Thread(self.clock, "pool")
        self.open = 0
        self.arrived: dict[int, Prompt] = {}  # by the identity of its tokens
        self.dispatcher = Dispatcher(Policy(always=shape.role == "prefill"), 10**6, itertools.count().__next__)
        self._workers = [_Worker(self, str(number), shape.role) for number in range(shape.workers)]
        self._turns = itertools.cycle(self._workers) if round_robin else None
        self.sink = _Worker(self, "sink", "decode") if shape.role == "prefill" else None

    def run(self, prompts: Iterable[Prompt]) -> Outcome:
        for prompt in prompts:
            self.open += 1
            self.thread.at(prompt.at, self._arrive, prompt)
        self._report()
        self._tick()
        while self.open:
            self.clock.step()
        return self.outcome

    def _arrive(self, prompt: Prompt) -> None:
        self.arrived[id(prompt.tokens)] = prompt
        job = Job(id="", fingerprint="model", prompt=prompt.tokens, max_tokens=1)
        if self._turns:
            next(self._turns).open(-1, Dispatch(job=job))
        else:
            self.dispatcher.submit(job, Arrival(self.clock.now), self.clock.now)

    def _report(self) -> None:
        for worker in filter(None, [*self._workers, self.sink]):
            self.dispatcher.report(worker.member, worker.status(), self.clock.now)
        self.thread.after(STATUS_SECONDS, self._report)

    def _tick(self) -> None:
        self.dispatcher.tick(self.clock.now)
        self.thread.after(TICK_SECONDS, self._tick)


class _Worker:
    def __init__(self, pool: CachingPool, name: str, role: Role) -> None:
        self._pool, self._name, self._role = pool, name, role
        self._changes: dict[int, bool] = {}
        self._pages = PagePool(
            pool.shape.pages, changed=lambda name, kept: self._changes.update({page_key(name): kept})
        )
        self._queue: deque[tuple[int, Prompt]] = deque()
        self._reading = False
        self._answering = 0
        self.member = Member(self, name, WorkerStatus(id=name, role=role, revision="", ready=False, load=Load()))

    def status(self) -> WorkerStatus:
        queued, changes = sum(len(prompt.tokens) for _, prompt in self._queue), self._changes
        news = CacheNews(False, [key for key in changes if changes[key]], [key for key in changes if not changes[key]])
        changes.clear()
        return WorkerStatus(
            id=self._name,
            role=self._role,
            revision="",
            ready=True,
            load=Load(running=self._answering, waiting=len(self._queue), queued_tokens=queued),
            fingerprint="model",
            context_tokens=1 << 30,
            page_size=self._pool.shape.page_size,
            root_hash=b"" if self is self._pool.sink else ROOT,
            cache=news,
        )

    def open(self, call: int, dispatch: Dispatch) -> None:
        if self is not self._pool.sink:
            self._queue.append((call, self._pool.arrived[id(dispatch.job.prompt)]))
            self._pool.thread.after(0, self._read_next)

    def send(self, command: Close | EndChoice) -> None:
        """Nothing is cancelled here."""

    def _read_next(self) -> None:
        if self._reading or not self._queue:
            return
        (call, prompt), shape = self._queue[0], self._pool.shape
        names, pages = chain(ROOT, prompt.tokens, shape.page_size), -(-len(prompt.tokens) // shape.page_size)
        if lease := self._pages.lease(names[: (len(prompt.tokens) - 1) // shape.page_size], pages):
            self._reading, hits = True, len(lease.path) * shape.page_size
            self._pool.outcome.tokens += len(prompt.tokens)
            self._pool.outcome.hits += hits
            self._say(self, call, Admitted(hits))
            self._pool.thread.after((len(prompt.tokens) - hits) / shape.tokens_per_second, self._read, lease, names)

    def _read(self, lease: Lease, names: list[bytes]) -> None:
        (call, prompt), pool = self._queue.popleft(), self._pool
        self._pages.publish(lease, names)
        pool.outcome.first_tokens.append(pool.clock.now + pool.shape.step_seconds - prompt.at)
        self._say(pool.sink or self, call, HandedOver("", 0, 0))
        self._reading = False
        self._answering += 1
        pool.thread.after(0 if pool.sink else prompt.answer * pool.shape.step_seconds, self._finish, call, lease)
        self._read_next()

    def _finish(self, call: int, lease: Lease) -> None:
        self._pages.release(lease)
        self._answering -= 1
        self._pool.open -= 1
        self._say(self._pool.sink or self, call, Tokens([0], "length"))
        self._read_next()

    def _say(self, worker: "_Worker", call: int, event: Event) -> None:
        self._pool.dispatcher.receive(worker.member, call, event, self._pool.clock.now)
