"""Sends a workload to a simulated pool of measured workers, and times every token as a client would."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from baton.config.settings import Disaggregate
from baton.config.spec import ROLES, PoolSpec, Role
from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.job import Event, Failed, Job, Tokens
from baton.protocol.output_queue import OutputQueue
from baton.utils.queue_time import QueueTimeTracker
from baton_router.policy.disaggregation import RoutingConfig
from baton_sim.cluster import Cluster
from baton_sim.planner.profile import Profile, ProfiledCosts
from baton_sim.planner.traces import BLOCK_TOKENS, TraceRequest
from baton_sim.workers.model import VOCABULARY
from baton_sim.workers.process import FINGERPRINT, WorkerConfig

HOP_SECONDS = 0.0005  # assumed, for each message between two processes
_START_SECONDS = 1.0  # for the router to find its workers
_MAX_IDLE_SECONDS = 1.0  # Longer idle periods are skipped.
_ID_TOKENS = 12  # the tokens that encode a trace block's id

Miss = Literal["refused", "unadmitted", "late", "stalled"]
"""The request failed; missed TTFT before decode admitted it; missed TTFT after that; or missed the ITL target."""
PoolKind = Literal["Colocated", "Fixed split", "Elastic roles"]


class PoolLayout(NamedTuple):
    prefill: int
    decode: int
    disaggregate: Disaggregate = "auto"
    chunk: int | None = None  # decode's maxBatchTokens, in place of the manifest's
    paced: bool = True  # The pool is told the ITL target, and so cuts its chunks to fit.
    elastic: bool = True  # False keeps streams off prefill workers under `auto`. No manifest can ask for that.

    @property
    def kind(self) -> PoolKind:
        if not self.prefill:
            return "Colocated"
        return "Elastic roles" if self.disaggregate == "auto" and self.elastic else "Fixed split"

    def cost(self, profile: Profile) -> int:
        return self.prefill * profile.worker("prefill").cost + self.decode * profile.decode.cost


@dataclass(slots=True)
class RequestTiming:
    """The timing of one request, as its client saw it."""

    sent: float
    tokens: list[float] = field(default_factory=list)  # when each came
    miss: Miss | None = None  # the first
    ended: bool = False

    @property
    def ttft(self) -> float:
        return self.tokens[0] - self.sent if self.tokens else math.inf


class Replay:
    def __init__(
        self,
        spec: PoolSpec,
        profile: Profile,
        layout: PoolLayout,
        requests: list[TraceRequest],
        only: range = range(0),
        seed: int = 0,
    ) -> None:
        """The requests must be in order, non-empty and within the context. `only` limits those that are measured."""
        self.timings: list[RequestTiming] = []
        self.misses: Counter[Miss] = Counter()  # of the measured requests
        self.missed: list[int] = []  # the numbers of all requests that have missed, in the order in which they did
        self._requests, self._measured = requests, only or range(len(requests))
        self.unfinished = self.unanswered = len(self._measured)  # `unanswered` have had no token or failure yet.
        first, inter = (ms and ms / 1000 for ms in (spec.targets.first_token_ms, spec.targets.inter_token_ms))
        self._ttft_target, self._itl_target = first or math.inf, inter or math.inf
        # With no prefix in common a cache changes almost nothing, and its block hashes would take much of the time.
        # A stream moves through the caches, though.
        cached = layout.kind == "Elastic roles" or any(each.blocks for each in requests)
        configs = {
            role: [_worker_config(spec, profile, role, layout.chunk if role == "decode" else None, cached)] * count
            for role, count in zip(ROLES, (layout.prefill, layout.decode), strict=True)
        }
        always = layout.disaggregate == "always" and layout.prefill > 0
        policy = RoutingConfig(always, first, inter if layout.paced else None, elastic=layout.elastic)
        timeout, latency = spec.routing.queue_timeout_seconds, (HOP_SECONDS, HOP_SECONDS)
        self.cluster = Cluster(configs, policy, timeout, random.Random(seed), latency=latency)
        self._clock, self._router = self.cluster.clock, self.cluster.router
        self._block_ids: dict[object, int] = {}  # Trace blocks are numbered in order of first use.
        self._origin = _START_SECONDS - requests[0].seconds
        self._open = 0
        self._schedule_next()

    def run(self, enough: Callable[[], bool] = lambda: False) -> list[RequestTiming]:
        """Run until the measured requests end or `enough` holds, and return their timings. It may be called again."""
        step = self._clock.step
        while self.unfinished and not enough():
            for _ in range(64):
                step()
        return self.timings[self._measured.start : self._measured.stop]

    def _schedule_next(self) -> None:
        if (number := len(self.timings)) < len(self._requests):
            seconds = self._requests[number].seconds
            if not self._open:
                self._origin = min(self._origin, self._clock.now + _MAX_IDLE_SECONDS - seconds)
            self._router.thread.at(self._origin + seconds, self._arrive, number)

    def _arrive(self, number: int) -> None:
        if number < len(self.timings):
            return  # It arrived earlier, since an idle period was skipped.
        now, traced = self._clock.now, self._requests[number]
        self.timings.append(timing := RequestTiming(now))
        self._open += 1
        job = Job(id=str(number), fingerprint=FINGERPRINT, prompt=self._prompt(number), max_tokens=traced.tokens_out)
        request = self._router.dispatcher.submit(job, QueueTimeTracker(now), now)
        early, request.events = request.events, _Listener(partial(self._on_event, number))
        for event in early:
            request.events.put(event)

        def check_first_token() -> None:
            if not timing.tokens:
                self._miss(number, "late" if request.attempt and request.attempt.admission else "unadmitted")

        if self._ttft_target < math.inf:
            self._router.thread.after(self._ttft_target, check_first_token)
        self._schedule_next()

    def _on_event(self, number: int, event: Event) -> bool:
        now, times = self._clock.now, self.timings[number].tokens
        if isinstance(event, Tokens):
            if not times:
                self.unanswered -= number in self._measured
            elif now - times[-1] > self._itl_target:
                self._miss(number, "stalled")
            times.append(now)
            if event.finish:
                self._end(number)
        elif isinstance(event, Failed):
            self.unanswered -= not times and number in self._measured
            self._miss(number, "refused")
            self._end(number)
        return True

    def _miss(self, number: int, miss: Miss) -> None:
        if not (timing := self.timings[number]).miss:
            timing.miss = miss
            self.missed.append(number)
            self.misses[miss] += number in self._measured

    def _end(self, number: int) -> None:
        self._open -= 1
        self.timings[number].ended = True
        self.unfinished -= number in self._measured
        if not self._open:
            self._schedule_next()

    def _prompt(self, number: int) -> list[int]:
        """Block hashes are chained, so a trace block need differ from others only in its first tokens."""
        traced = self._requests[number]
        tokens = [0] * traced.tokens_in
        for start, block in zip(range(0, len(tokens), BLOCK_TOKENS), [*traced.blocks, ("own", number)], strict=False):
            block_id = self._block_ids.setdefault(block, len(self._block_ids))
            tokens[start : start + _ID_TOKENS] = [block_id // VOCABULARY**at % VOCABULARY for at in range(_ID_TOKENS)]
        return tokens[: traced.tokens_in]


class _Listener(OutputQueue):
    """A client that reads at once."""

    def __init__(self, on_event: Callable[[Event], bool]) -> None:
        self.put = on_event  # type: ignore[method-assign, assignment]


def _worker_config(spec: PoolSpec, profile: Profile, role: Role, chunk: int | None, cached: bool) -> WorkerConfig:
    worker, engine = profile.worker(role), spec.workers(role).engine
    costs, batch_tokens = ProfiledCosts(worker), chunk or engine.max_batch_tokens or worker.batch_tokens
    context, requests = worker.context_limit(batch_tokens), worker.request_limit(min(engine.max_requests, batch_tokens))
    return WorkerConfig(
        kv_spec=worker.kv_spec,
        pages=worker.kv_spec.pool_pages(worker.kv_tokens),
        state_slots=worker.state_slots,
        limits=SchedulerConfig(worker.page_size, context, batch_tokens, requests),
        step_cost=costs.step_cost(batch_tokens),
        overlap=worker.gpus > 0,
        prefix_cache=cached and engine.prefix_cache,
        measured=worker,
    )
