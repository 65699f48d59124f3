"""The autoscaling policy: how many workers each role needs, from the routers' reports. It has no I/O and no clock.

A role's need is its load in fractional workers. It must not depend on how many workers run, or a steady load would
make the count oscillate. Nor must it depend on where the work runs: under `auto`, a prompt is prefill's load and a
stream is decode's, whichever role has it.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean

from baton.config.spec import DEFAULT_FIRST_TOKEN_MS, ROLES, PoolSpec, Role
from baton.protocol.router_report import RouterLoad, RouterReport
from baton.protocol.wire import WorkerStatus

SAMPLE_SECONDS = 2.0

_MAX_SAMPLE_GAP_SECONDS = 30.0  # After a longer gap between samples, the history cannot justify a scale-down.

# Target utilizations, before headroom.
_PREFILL_UTILIZATION = 0.95  # of a prefill worker's time
_TTFT_UTILIZATION = 0.65  # of the TTFT target
_DECODE_UTILIZATION = 0.9  # of a decode worker's KV pages, and of its batch slots
_ITL_UTILIZATION = 0.85  # of the ITL target

_SMOOTHING_SECONDS = 30.0  # the time constant of the short-term average of the need
_BASELINE_SECONDS = 600.0  # that of its long-term average
_DEVIATION_SECONDS = 1800.0  # that of the average distance between the two
_HEADROOM_DEVIATIONS = 1.2
_MAX_HEADROOM = 0.5  # as a fraction of the need
_SHRINK_MARGIN = 0.2  # times the square root of the need, so that a need near a whole number does not flap


@dataclass(frozen=True)
class ReplicaRange:
    """The autoscaler's recommendation. A replica count changes only if it lies outside this range."""

    minimum: int = 0
    maximum: float = math.inf

    def clamp(self, count: int, spec: PoolSpec, role: Role) -> int:
        workers = spec.workers(role)
        return int(min(max(min(count, self.maximum), self.minimum, workers.replicas), workers.replica_limit))


class Autoscaler:
    """Autoscales one pool. A new instance scales nothing down until it has observed a whole stabilization window."""

    def __init__(self, stabilization_seconds: float) -> None:
        self._histories = {role: _History(stabilization_seconds) for role in ROLES}
        self._sampled = -math.inf
        self._arrivals: dict[str, int] = {}  # by router
        self._computed: dict[str, int] = {}  # prompt tokens, by worker

    def observe(
        self, spec: PoolSpec, counts: dict[Role, int], reports: list[RouterReport], complete: bool, now: float
    ) -> dict[Role, ReplicaRange]:
        """Take one sample. `counts` are the current desired replicas. Unless the reports are `complete`, none falls."""
        seconds, self._sampled = now - self._sampled, now
        totals = {name: sum(getattr(each.demand, name) for each in reports) for name in RouterLoad.__struct_fields__}
        demand = RouterLoad(**totals)
        before, self._arrivals = self._arrivals, {each.id: each.demand.arrivals for each in reports}
        active = demand.open > 0 or _growth(before, self._arrivals) > 0
        workers = list({each.status.id: each.status for report in reports for each in report.workers}.values())
        before, self._computed = self._computed, {each.id: each.load.prompt_tokens_computed for each in workers}
        # Under `auto` decode prefills what prefill has no time for. That is prefill's load, unless it is pooling.
        poolers = {each.id for each in workers if each.role == "decode" and (demand.input_jobs or not each.generates)}
        input_rate = _growth(before, {name: self._computed[name] for name in poolers}) / seconds
        prompt_rate = _growth(before, self._computed) / seconds - input_rate
        released = any(each.state.released for each in workers)  # Memory is released, and only a worker could resume.

        prefills = [each for each in workers if each.role == "prefill" and each.ready]
        queued = demand.unread_tokens - demand.delayed_tokens
        prefill_need = _prefill_need(spec, prefills, demand.unread_prompts, queued, prompt_rate)
        lenders = [each for each in workers if each.role == "prefill" and each.streams and each.load.running]
        decodes = [each for each in workers if each.role == "decode" and each.ready and each.load.pages.total]
        decode_need = _decode_need(spec, decodes, lenders, demand)
        # Prefill never grows for streams. But it keeps the workers whose streams decode could not take back.
        kept_for_streams = {"prefill": min(max(0.0, decode_need - len(decodes)), len(lenders)), "decode": 0.0}

        needs = {}
        for role in ROLES:
            own = [each for each in workers if each.role == role]
            ready = [each for each in own if each.ready]
            if not ready:
                exact = 0.0
            elif role == "prefill":
                exact = prefill_need
            else:
                exact = decode_need + _prefill_need(spec, ready, demand.input_jobs, demand.input_tokens, input_rate)
                prompts, tokens = demand.unread_prompts, demand.unread_tokens
                if not spec.prefill.replica_limit and demand.waiting_tokens:  # They queue behind running prefills.
                    prompts, tokens = demand.open - demand.input_jobs, tokens + demand.waiting_tokens
                overflow = _prefill_overflow(spec, prefill_need)
                exact += overflow * _prefill_need(spec, ready, prompts, tokens, prompt_rate)
            # A backlog grows while workers load, and is no reason to ask for more of them again and again.
            ceiling = max(2 * len(ready), len(ready) + 2)
            overloaded = exact > ceiling or (exact >= len(ready) and any(each.loading for each in own))
            observed = complete and seconds <= _MAX_SAMPLE_GAP_SECONDS and (bool(ready) or not active)
            history = self._histories[role]
            history.observe_count(counts[role], spec.workers(role).replicas, now)
            may_shrink = observed and not (overloaded or released)
            need = history.add(min(exact, ceiling), kept_for_streams[role], active, may_shrink, seconds, now)
            needs[role] = replace(need, minimum=min(need.minimum, ceiling))
        return needs


def _growth(before: dict[str, int], after: dict[str, int]) -> int:
    """The total increase of some counters. One that is seen for the first time adds nothing."""
    return sum(max(0, total - before.get(name, total)) for name, total in after.items())


def _prefill_need(spec: PoolSpec, ready: list[WorkerStatus], prompts: int, tokens: int, token_rate: float) -> float:
    """The workers that it takes to keep up with `token_rate`, and to prefill the queued tokens within the TTFT."""
    if not ready:
        return 0.0
    token_seconds = fmean(each.load.step_cost.mean_token_seconds for each in ready)
    target = (spec.targets.first_token_ms or DEFAULT_FIRST_TOKEN_MS) / 1000
    to_keep_up = token_rate * token_seconds / _PREFILL_UTILIZATION
    # One prompt is prefilled by one worker, however long it is.
    to_clear_queue = min(tokens * token_seconds / (_TTFT_UTILIZATION * target), prompts)
    return max(to_keep_up, to_clear_queue)


def _prefill_overflow(spec: PoolSpec, prefill_need: float) -> float:
    """The share of prompts that decode must prefill, because prefill at its largest has no time for them."""
    if not (most := spec.prefill.replica_limit):
        return 1.0
    return 1 - most / prefill_need if spec.routing.disaggregate == "auto" and prefill_need > most else 0.0


def _decode_need(spec: PoolSpec, ready: list[WorkerStatus], lenders: list[WorkerStatus], demand: RouterLoad) -> float:
    """The decode workers that it takes to hold every stream. `lenders` are the prefill workers that have some."""
    if not demand.streams or not ready:
        return 0.0
    lent = [(each, min(each.streams or 0, each.load.running)) for each in lenders]
    lent_streams = min(sum(streams for _, streams in lent), demand.streams)
    lent_pages = sum(each.load.pages.in_use * streams / each.load.running for each, streams in lent)
    # Pages that wait for prefill are no reason for more decode, and nor are the requests that queue behind them.
    own_tokens = demand.stream_tokens * (1 - lent_streams / demand.streams)
    share = own_tokens and own_tokens / (own_tokens + demand.unread_tokens)
    queueing = 1 + min(1, demand.waiting_tokens / (demand.stream_tokens + demand.unread_tokens))
    pages = share * sum(1 - (each.load.pages.free + each.load.pages.cached) / each.load.pages.total for each in ready)
    pages += lent_pages / fmean(each.load.pages.total for each in ready)
    slots = (share * sum(each.load.running for each in ready) + lent_streams) / spec.decode.engine.max_requests
    need = queueing * max(pages, slots) / _DECODE_UTILIZATION
    if target_ms := spec.targets.inter_token_ms:
        target, idle = target_ms / 1000, fmean(each.idle_step_seconds for each in ready)
        steps = [(each.load.step_cost.step_seconds, each.idle_step_seconds, each.load.running) for each in ready]
        for each, streams in lent:  # The roles' workers may differ in speed, as their idle steps do.
            slower = idle / each.idle_step_seconds if each.idle_step_seconds else 1
            steps.append((slower * each.load.step_cost.step_seconds, idle, streams))
        need = max(need, sum(_itl_load(*each, target) for each in steps))
    return min(need, demand.open + demand.streams)


def _itl_load(step: float, idle: float, streams: int, target: float) -> float:
    """The used fraction of the time between an idle step and the ITL target. More workers reduce only that part."""
    if idle >= target:  # out of reach for any number of workers
        return 0.0
    spare = max(_ITL_UTILIZATION * target - idle, (target - idle) / 2)
    return min(max(0.0, step - idle) / spare, streams)


class _History:
    """Smooths a role's need, adds headroom for its variation, and keeps its peak over the stabilization window."""

    def __init__(self, stabilization_seconds: float) -> None:
        self._window = stabilization_seconds
        self._smooth = self._baseline = self._deviation = 0.0
        self._age = 0.0
        self._peaks: deque[tuple[float, float]] = deque()  # (time, count) within the window, counts falling
        self._count = math.inf
        self._deferred = 0, -math.inf  # a count that another operator chose, and until when it is respected

    def observe_count(self, count: int, minimum: int, now: float) -> None:
        """Two operators with different histories may want different headroom. The one that wants less defers."""
        if count > max(self._count, minimum, self._peaks[0][1] if self._peaks else math.inf):
            self._deferred = count, now + _DEVIATION_SECONDS
        self._count = count

    def add(
        self, exact: float, lent: float, active: bool, may_shrink: bool, seconds: float, now: float
    ) -> ReplicaRange:
        """`lent` more workers are kept if they run, and are never asked for."""
        need = self._with_headroom(exact, min(seconds, 2 * SAMPLE_SECONDS))
        minimum = max(1, math.ceil(need)) if active else 0
        keep = max(1, math.ceil(need + lent + _SHRINK_MARGIN * math.sqrt(need))) if active else 0
        peak = keep if may_shrink else math.inf
        while self._peaks and self._peaks[-1][1] <= peak:
            self._peaks.pop()
        self._peaks.append((now, peak))
        while self._peaks[0][0] < now - self._window:
            self._peaks.popleft()
        theirs, until = self._deferred
        return ReplicaRange(minimum, max(self._peaks[0][1], theirs if now < until else 0))

    def _with_headroom(self, exact: float, seconds: float) -> float:
        """A worker takes minutes to start, so a bursty load needs more headroom than a steady one."""
        self._age += seconds
        self._smooth = _ewma(self._smooth, exact, seconds / min(_SMOOTHING_SECONDS, self._window))
        if self._age < 3 * _SMOOTHING_SECONDS:  # The ramp after the operator starts is not variation.
            self._baseline = self._smooth
        self._baseline = _ewma(self._baseline, self._smooth, seconds / _BASELINE_SECONDS)
        distance = abs(self._smooth - self._baseline)
        self._deviation = _ewma(self._deviation, distance, seconds / min(self._age, _DEVIATION_SECONDS))
        return self._smooth + min(_HEADROOM_DEVIATIONS * self._deviation, _MAX_HEADROOM * self._smooth)


def _ewma(old: float, new: float, time_constants: float) -> float:
    return new + (old - new) * math.exp(-time_constants)
