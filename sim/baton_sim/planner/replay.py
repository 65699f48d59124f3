"""Sends a workload to a simulated pool of measured workers, and times every token as a client would."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.config.settings import Disaggregate
from baton.config.spec import ROLES, PoolSpec, Role
from baton.engine.scheduler.scheduler import Limits
from baton.protocol.job import Event, Failed, Job, Tokens
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.output_queue import OutputQueue
from baton.utils.arrival import Arrival
from baton_router.policy.disaggregation import RoutingPolicy
from baton_sim.cluster import Cluster
from baton_sim.planner.profile import Profile, ProfiledCosts
from baton_sim.planner.traces import BLOCK_TOKENS, TraceRequest
from baton_sim.workers.model import VOCABULARY
from baton_sim.workers.process import FINGERPRINT, WorkerConfig

HOP_SECONDS = 0.0005  # assumed, for each message between two processes
_LAYERS = 4  # that a model's are grouped into, since each is several events
_START_SECONDS = 1.0  # in which the router finds its workers
_LONGEST_REST_SECONDS = 1.0  # An empty pool only exchanges statuses, so more is skipped.
_NAME_TOKENS = 12  # that spell a block's number

Miss = Literal["refused", "unadmitted", "late", "stalled"]
"""It failed; its first token was late, and decode had no room for it yet; that was just late; a gap was too long."""


class PoolLayout(NamedTuple):
    prefill: int
    decode: int
    disaggregate: Disaggregate = "auto"
    chunk: int | None = None  # decode's maxBatchTokens, in place of the manifest's

    def cost(self, profile: Profile) -> int:
        return self.prefill * profile.worker("prefill").cost + self.decode * profile.decode.cost


@dataclass(slots=True)
class RequestTiming:
    """Of one answer, as its client saw it."""

    sent: float
    tokens: list[float] = field(default_factory=list)  # when each came
    miss: Miss | None = None  # the first
    ended: bool = False

    @property
    def first_token(self) -> float:
        return self.tokens[0] - self.sent if self.tokens else math.inf


class Replay:
    def __init__(
        self,
        spec: PoolSpec,
        profile: Profile,
        layout: PoolLayout,
        requests: list[TraceRequest],
        judged: range | None = None,
    ) -> None:
        """The requests must be in order, and each must fit the context and have a prompt and an answer."""
        self.deliveries: list[RequestTiming] = []
        self.misses: Counter[Miss] = Counter()  # of the judged requests
        self._requests, self._judged = requests, judged or range(len(requests))
        self.unended = self.unanswered = len(self._judged)  # of those. The second have had no token and no failure.
        first, inter = (ms and ms / 1000 for ms in (spec.targets.first_token_ms, spec.targets.inter_token_ms))
        self._first_token, self._inter_token = first or math.inf, inter or math.inf
        # With no prefix in common a cache changes next to nothing, and its hashes would take much of the time.
        cached = any(each.blocks for each in requests)
        shapes = {
            role: [_shape(spec, profile, role, layout.chunk if role == "decode" else None, cached)] * count
            for role, count in zip(ROLES, (layout.prefill, layout.decode), strict=True)
        }
        policy = RoutingPolicy(layout.disaggregate == "always" and layout.prefill > 0, first, inter)
        timeout, latency = spec.routing.queue_timeout_seconds, (HOP_SECONDS, HOP_SECONDS)
        self.cluster = Cluster(shapes, policy, timeout, random.Random(0), latency=latency)
        self._clock, self._router = self.cluster.clock, self.cluster.router
        self._names: dict[object, list[int]] = {}  # of blocks
        self._origin = _START_SECONDS - requests[0].seconds
        self._open = 0
        self._expect_next()

    def run(self, enough: Callable[[], bool] = lambda: False) -> list[RequestTiming]:
        """Until the judged requests have ended, or enough is known. It returns their deliveries, and can go on."""
        step = self._clock.step
        while self.unended and not enough():
            for _ in range(64):
                step()
        return self.deliveries[self._judged.start : self._judged.stop]

    def _expect_next(self) -> None:
        if (number := len(self.deliveries)) < len(self._requests):
            seconds = self._requests[number].seconds
            if not self._open:
                self._origin = min(self._origin, self._clock.now + _LONGEST_REST_SECONDS - seconds)
            self._router.thread.at(self._origin + seconds, self._arrive, number)

    def _arrive(self, number: int) -> None:
        if number < len(self.deliveries):
            return  # It was brought forward.
        now, asked = self._clock.now, self._requests[number]
        self.deliveries.append(delivery := RequestTiming(now))
        self._open += 1
        job = Job(id=str(number), fingerprint=FINGERPRINT, prompt=self._prompt(number), max_tokens=asked.tokens_out)
        request = self._router.dispatcher.submit(job, Arrival(now), now)
        early, request.events = request.events, _Listener(self._listen(number, delivery))
        for event in early:
            request.events.put(event)

        def check_first_token() -> None:
            if not delivery.tokens:
                self._miss(number, "late" if request.attempt and request.attempt.admission else "unadmitted")

        if self._first_token < math.inf:
            self._router.thread.after(self._first_token, check_first_token)
        self._expect_next()

    def _listen(self, number: int, delivery: RequestTiming) -> Callable[[Event], bool]:
        clock, times, longest = self._clock, delivery.tokens, self._inter_token

        def hear(event: Event) -> bool:
            if isinstance(event, Tokens):
                if not times:
                    self.unanswered -= number in self._judged
                elif clock.now - times[-1] > longest:
                    self._miss(number, "stalled")
                times.append(clock.now)
                if event.finish:
                    self._end(number)
            elif isinstance(event, Failed):
                self.unanswered -= not times and number in self._judged
                self._miss(number, "refused")
                self._end(number)
            return True

        return hear

    def _miss(self, number: int, miss: Miss) -> None:
        if not (delivery := self.deliveries[number]).miss:
            delivery.miss = miss
            self.misses[miss] += number in self._judged

    def _end(self, number: int) -> None:
        self._open -= 1
        self.deliveries[number].ended = True
        self.unended -= number in self._judged
        if not self._open:
            self._expect_next()

    def _prompt(self, number: int) -> list[int]:
        """A page's name takes in all before it, so a block need differ from others only at its start."""
        asked = self._requests[number]
        tokens = [0] * asked.tokens_in
        for start, block in zip(range(0, len(tokens), BLOCK_TOKENS), [*asked.blocks, ("own", number)], strict=False):
            if block not in self._names:
                self._names[block] = [len(self._names) // VOCABULARY**at % VOCABULARY for at in range(_NAME_TOKENS)]
            tokens[start : start + _NAME_TOKENS] = self._names[block]
        return tokens[: asked.tokens_in]


class _Listener(OutputQueue):
    """A client that reads at once."""

    def __init__(self, hear: Callable[[Event], bool]) -> None:
        self.put = hear  # type: ignore[method-assign, assignment]


def _shape(spec: PoolSpec, profile: Profile, role: Role, chunk: int | None, cached: bool) -> WorkerConfig:
    worker, engine = profile.worker(role), spec.workers(role).engine
    costs, batch_tokens = ProfiledCosts(worker), chunk or engine.max_batch_tokens or worker.batch_tokens
    # Only the size of a page matters here, and that of a head is whatever gives it.
    head_size = max(1, round(worker.kv_bytes_per_token / (4 * _LAYERS)))
    pages = -(-worker.kv_tokens // worker.page_size)
    context = min(worker.context_tokens, worker.kv_tokens)
    return WorkerConfig(
        layout=KVCacheSpec(
            layers=_LAYERS, kv_heads=1, head_size=head_size, page_size=worker.page_size, dtype="float16"
        ),
        pages=pages,
        limits=Limits(worker.page_size, context, batch_tokens, min(engine.max_requests, batch_tokens)),
        step_cost=costs.step_cost(batch_tokens),
        overlap=worker.gpus > 0,
        prefix_cache=cached and engine.prefix_cache,
        measured=worker,
    )
