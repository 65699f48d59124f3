"""A queueing model of a pool, for autoscaling studies over hours. The real autoscaler sizes it.

It simulates requests and not steps. A prefill worker computes one prompt after another, and a decode worker's step time
grows with the KV that its streams hold. Every prompt goes through prefill, and nothing is cached.
"""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from operator import attrgetter

from baton.config.spec import ROLES, PoolSpec, Role
from baton.protocol.router_report import ConnectedWorker, RouterLoad, RouterReport
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, PageCounts, WorkerStatus
from baton_operator.autoscaler.policy import SAMPLE_SECONDS, Autoscaler
from baton_sim.clock import Clock, Thread
from baton_sim.planner.traces import TraceRequest

_COST_NOISE = 0.1  # the relative error of a worker's step cost model


@dataclass(frozen=True)
class WorkerThroughput:
    prompt_tokens_per_second: float
    idle_step_seconds: float
    full_step_seconds: float  # with the whole KV pool in use
    kv_tokens: int
    start_seconds: float


@dataclass
class AutoscalingResult:
    requests: int = 0
    met: int = 0  # requests that met the TTFT target, and the ITL target at every token
    worker_seconds: float = 0.0  # loading and draining included
    changes: list[tuple[float, Role, int]] = field(default_factory=list)


@dataclass(eq=False)
class _Worker:
    id: str
    ready_at: float
    free_at: float = 0.0  # prefill: when its queue will be empty
    computed: int = 0
    held: int = 0  # decode: KV tokens, of streams and of prompts in prefill
    requests: int = 0
    stream_tokens: int = 0
    streams: list[tuple[float, float, bool, TraceRequest]] = field(default_factory=list)  # a heap, by last step
    steps: float = 0.0
    counted_at: float = 0.0
    slow_at: float = -math.inf  # when a step last took too long
    timer: int = 0  # the number of its latest timer. Earlier ones are ignored.


class QueueingPool:
    def __init__(
        self, spec: PoolSpec, hardware: WorkerThroughput, stabilization_seconds: float, warm: dict[Role, int]
    ) -> None:
        self._spec, self._hardware = spec, hardware
        self._ttft_target = (spec.targets.first_token_ms or math.inf) / 1000
        self._itl_target = (spec.targets.inter_token_ms or math.inf) / 1000
        self._autoscaler = Autoscaler(stabilization_seconds)
        self._clock = Clock()
        self._thread = Thread(self._clock, "pool")
        self._random = random.Random(0)
        self._numbers = itertools.count()
        self._workers = {role: [self._new_worker(0) for _ in range(warm[role])] for role in ROLES}
        self._ready = {role: list(workers) for role, workers in self._workers.items()}
        self._draining: list[_Worker] = []
        self._waiting: deque[TraceRequest] = deque()
        self._demand = RouterLoad()
        self._result = AutoscalingResult()

    def run(self, requests: Iterable[TraceRequest], seconds: float) -> AutoscalingResult:
        """The requests must be in order. Workers are paid for up to `seconds`."""
        self._arrivals, self._end = iter(requests), seconds
        self._thread.at(0, self._sample)
        self._schedule_next()
        while self._clock.now < seconds or self._demand.open:
            self._clock.step()
        return self._result

    # A request

    def _schedule_next(self) -> None:
        if request := next(self._arrivals, None):
            self._thread.at(request.seconds, self._arrive, request)

    def _arrive(self, request: TraceRequest) -> None:
        self._result.requests += 1
        self._demand.arrivals += 1
        self._demand.open += 1
        self._demand.waiting_tokens += request.tokens_in
        self._waiting.append(request)
        self._admit()
        self._schedule_next()

    def _admit(self) -> None:
        now, demand, prefills = self._clock.now, self._demand, self._ready["prefill"]
        while self._waiting and prefills:
            request = self._waiting[0]
            max_held, slots = self._hardware.kv_tokens - _kv_tokens(request), self._spec.decode.engine.max_requests
            decodes = [each for each in self._ready["decode"] if each.held <= max_held and each.requests < slots]
            timeout = self._spec.routing.queue_timeout_seconds
            if not decodes and max_held >= 0 and (not timeout or now - request.seconds < timeout):
                return
            demand.waiting_tokens -= self._waiting.popleft().tokens_in
            if not decodes:
                demand.open -= 1
                continue
            decode, prefill = min(decodes, key=attrgetter("requests")), min(prefills, key=attrgetter("free_at"))
            decode.held += _kv_tokens(request)
            decode.requests += 1
            demand.unread_prompts += 1
            demand.unread_tokens += request.tokens_in
            prefill.free_at = max(now, prefill.free_at) + request.tokens_in / self._hardware.prompt_tokens_per_second
            self._thread.at(prefill.free_at, self._hand_over, request, prefill, decode)

    def _hand_over(self, request: TraceRequest, prefill: _Worker, decode: _Worker) -> None:
        now, demand = self._clock.now, self._demand
        prefill.computed += request.tokens_in
        demand.unread_prompts -= 1
        demand.unread_tokens -= request.tokens_in
        self._change_streams(decode, request, 1)
        in_time = now + self._step_seconds(decode) - request.seconds <= self._ttft_target
        heappush(decode.streams, (decode.steps + request.tokens_out, now, in_time, request))
        self._set_timer(decode)

    def _finish(self, decode: _Worker, timer: int) -> None:
        if timer != decode.timer:
            return
        _, began, in_time, request = heappop(decode.streams)
        self._change_streams(decode, request, -1)
        self._result.met += in_time and decode.slow_at <= began
        self._demand.open -= 1
        decode.held -= _kv_tokens(request)
        decode.requests -= 1
        self._set_timer(decode)
        self._admit()

    def _change_streams(self, decode: _Worker, request: TraceRequest, sign: int) -> None:
        now, step = self._clock.now, self._step_seconds(decode)
        decode.steps += (now - decode.counted_at) / step
        decode.counted_at = now
        if step > self._itl_target:
            decode.slow_at = now
        decode.stream_tokens += sign * _kv_tokens(request)
        self._demand.streams += sign
        self._demand.stream_tokens += sign * _kv_tokens(request)

    def _set_timer(self, decode: _Worker) -> None:
        decode.timer += 1
        if decode.streams:
            seconds = max(0.0, decode.streams[0][0] - decode.steps) * self._step_seconds(decode)
            self._thread.after(seconds, self._finish, decode, decode.timer)

    def _step_seconds(self, decode: _Worker) -> float:
        idle, full = self._hardware.idle_step_seconds, self._hardware.full_step_seconds
        return idle + (full - idle) * decode.stream_tokens / self._hardware.kv_tokens

    # The operator

    def _sample(self) -> None:
        now = self._clock.now
        linked = [ConnectedWorker("", self._status(each, role)) for role in ROLES for each in self._workers[role]]
        counts = {role: len(workers) for role, workers in self._workers.items()}
        reports = [RouterReport(demand=self._demand, workers=linked)]
        needs = self._autoscaler.observe(self._spec, counts, reports, True, now)
        for role, workers in self._workers.items():
            if (count := needs[role].clamp(len(workers), self._spec, role)) != len(workers):
                self._result.changes.append((now, role, count))
                self._draining += workers[count:]
                ready_at = now + self._hardware.start_seconds
                workers[count:] = [self._new_worker(ready_at) for _ in range(len(workers), count)]
            self._ready[role] = [each for each in workers if each.ready_at <= now]
        self._draining = [each for each in self._draining if each.requests or each.free_at > now]
        if now < self._end:
            self._result.worker_seconds += SAMPLE_SECONDS * sum(map(len, [self._draining, *self._workers.values()]))
        self._admit()
        self._thread.after(SAMPLE_SECONDS, self._sample)

    def _status(self, worker: _Worker, role: Role) -> WorkerStatus:
        hardware, ready = self._hardware, worker.ready_at <= self._clock.now
        noise = 1 + self._random.uniform(-_COST_NOISE, _COST_NOISE)
        load = EngineLoad(
            running=worker.requests,
            pages=PageCounts(total=hardware.kv_tokens, free=hardware.kv_tokens - worker.held, in_use=worker.held),
            prompt_tokens_computed=worker.computed,
            step_cost=StepCostModel(noise * self._step_seconds(worker), noise / hardware.prompt_tokens_per_second),
        )
        return WorkerStatus(
            id=worker.id,
            role=role,
            revision="",
            ready=ready,
            load=load,
            fingerprint="model" if ready else "",
            idle_step_seconds=hardware.idle_step_seconds,
        )

    def _new_worker(self, ready_at: float) -> _Worker:
        return _Worker(str(next(self._numbers)), ready_at)


def _kv_tokens(request: TraceRequest) -> int:
    return request.tokens_in + request.tokens_out // 2  # on average over its life
