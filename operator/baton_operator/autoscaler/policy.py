"""How many workers each role needs, from what the routers report. It has no I/O and no clock.

A need is worked out so that it does not depend on how many workers there are, or a steady load would not settle.
"""

import math
from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean

from baton.config.spec import ROLES, PoolSpec, Role
from baton.protocol.router_report import Demand, RouterReport
from baton.protocol.wire import WorkerStatus

SAMPLE_SECONDS = 2.0
DEFAULT_FIRST_TOKEN_MS = 2000

_BLIND_SECONDS = 30.0  # without a sample. What came before then says nothing of now.

# How much of a worker to aim to use, before headroom.
_BUSY_AIM = 0.95  # of prefill's time
_QUEUE_AIM = 0.65  # of the first-token target
_FULL_AIM = 0.9  # of decode's pages, and of its places for requests
_STEP_AIM = 0.85  # of the inter-token target

_SMOOTHING_SECONDS = 30.0
_USUAL_SECONDS = 600.0  # a swing is how far the need stands from its average over this long
_SWING_SECONDS = 1800.0  # over which swings are averaged
_HEADROOM_SWINGS = 1.2
_MOST_HEADROOM = 0.5  # of the need
_SHRINK_MARGIN = 0.2  # times the need's root, as its noise is: a need near a whole number must not flap


@dataclass(frozen=True)
class ReplicaRange:
    """A count below `least` rises to it at once, and one above `most` falls to it. Between them, it stays."""

    least: int = 0
    most: float = math.inf

    def applied_to(self, count: int, spec: PoolSpec, role: Role) -> int:
        workers = spec.workers(role)
        return int(min(max(min(count, self.most), self.least, workers.replicas), workers.replica_limit))


class Autoscaler:
    """One pool's. A new one shrinks nothing until it has watched for `patience` seconds."""

    def __init__(self, patience: float) -> None:
        self._histories = {role: _History(patience) for role in ROLES}
        self._sampled = -math.inf
        self._arrivals: dict[str, int] = {}  # by router
        self._computed: dict[str, int] = {}  # prompt tokens, by worker

    def observe(
        self, spec: PoolSpec, counts: dict[Role, int], reports: list[RouterReport], complete: bool, now: float
    ) -> dict[Role, ReplicaRange]:
        """`counts` are as last chosen. Unless the reports are `complete`, nothing shrinks."""
        seconds, self._sampled = now - self._sampled, now
        demand = Demand(
            **{name: sum(getattr(each.demand, name) for each in reports) for name in Demand.__struct_fields__}
        )
        before, self._arrivals = self._arrivals, {each.id: each.demand.arrivals for each in reports}
        active = demand.open > 0 or _growth(before, self._arrivals) > 0
        workers = list({each.status.id: each.status for report in reports for each in report.workers}.values())
        before, self._computed = self._computed, {each.id: each.load.prompt_tokens_computed for each in workers}
        # Under `auto` decode reads what prefill has no time for, so that counts as prefill's unless it is inputs.
        readers = {each.id for each in workers if each.role == "decode" and (demand.input_jobs or not each.generates)}
        input_rate = _growth(before, {name: self._computed[name] for name in readers}) / seconds
        prompt_rate = _growth(before, self._computed) / seconds - input_rate
        resting = any(each.state.released for each in workers)  # with no worker left, nothing could be resumed

        prefills = [each for each in workers if each.role == "prefill" and each.ready]
        prefill_need = _reading_need(spec, prefills, demand.unread_prompts, demand.unread_tokens, prompt_rate)

        needs = {}
        for role in ROLES:
            own = [each for each in workers if each.role == role]
            ready = [each for each in own if each.ready]
            if not ready:
                exact = 0.0
            elif role == "prefill":
                exact = prefill_need
            else:
                exact = _decode_need(spec, [each for each in ready if each.load.pages.total], demand)
                exact += _reading_need(spec, ready, demand.input_jobs, demand.input_tokens, input_rate)
                prompts, tokens = demand.unread_prompts, demand.unread_tokens
                if not spec.prefill.replica_limit and demand.waiting_tokens:  # they queue behind the prompts being read
                    prompts, tokens = demand.open - demand.input_jobs, tokens + demand.waiting_tokens
                exact += _prefill_overflow(spec, prefill_need) * _reading_need(
                    spec, ready, prompts, tokens, prompt_rate
                )
            # A backlog grows while workers load, and is no reason to ask for more of them again and again.
            ceiling = max(2 * len(ready), len(ready) + 2)
            swamped = exact > ceiling or (exact >= len(ready) and any(each.loading for each in own))
            sighted = complete and seconds <= _BLIND_SECONDS and not swamped and (bool(ready) or not active)
            history = self._histories[role]
            history.follow(counts[role], spec.workers(role).replicas, now)
            need = history.add(min(exact, ceiling), active, sighted and not resting, seconds, now)
            needs[role] = replace(need, least=min(need.least, ceiling))
        return needs


def _growth(before: dict[str, int], after: dict[str, int]) -> int:
    """Of counters. One that is seen for the first time may have been counting for long."""
    return sum(max(0, total - before.get(name, total)) for name, total in after.items())


def _reading_need(
    spec: PoolSpec, ready: list[WorkerStatus], prompts: int, tokens: int, tokens_per_second: float
) -> float:
    if not ready:
        return 0.0
    token_seconds = fmean(each.load.step_cost.mean_token_seconds for each in ready)
    target = (spec.targets.first_token_ms or DEFAULT_FIRST_TOKEN_MS) / 1000
    to_keep_up = tokens_per_second * token_seconds / _BUSY_AIM
    # One prompt is read by one worker, however long it is.
    to_clear_queue = min(tokens * token_seconds / (_QUEUE_AIM * target), prompts)
    return max(to_keep_up, to_clear_queue)


def _prefill_overflow(spec: PoolSpec, prefill_need: float) -> float:
    """The share of prompts that decode must read, because prefill at its largest has no time for them."""
    if not (most := spec.prefill.replica_limit):
        return 1.0
    return 1 - most / prefill_need if spec.routing.disaggregate == "auto" and prefill_need > most else 0.0


def _decode_need(spec: PoolSpec, ready: list[WorkerStatus], demand: Demand) -> float:
    if not demand.streams:
        return 0.0
    # Pages that wait for prefill are no reason for more decode, and nor are the requests that queue behind them.
    held = demand.stream_tokens + demand.unread_tokens
    weight = demand.stream_tokens / held * (1 + min(1, demand.waiting_tokens / held))
    pages = sum(1 - (each.load.pages.free + each.load.pages.cached) / each.load.pages.total for each in ready)
    places = sum(each.load.running for each in ready) / spec.decode.engine.max_requests
    need = weight * max(pages, places) / _FULL_AIM
    if target_ms := spec.targets.inter_token_ms:
        need = max(need, sum(_share_of_step(each, target_ms / 1000) for each in ready if each.load.running))
    return min(need, demand.open + demand.streams)


def _share_of_step(worker: WorkerStatus, target: float) -> float:
    """How much of the time that the target leaves beyond an idle step is taken. Only that part can be spread."""
    idle = worker.idle_step_seconds
    if idle >= target:  # out of reach for any number of workers
        return 0.0
    spare = max(_STEP_AIM * target - idle, (target - idle) / 2)
    return min(max(0.0, worker.load.step_cost.step_seconds - idle) / spare, worker.load.running)


class _History:
    """Smooths a role's need, adds headroom for the swings that it has shown lately, and remembers its peaks."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._smooth = self._usual = self._swing = 0.0
        self._age = 0.0
        self._peaks: deque[tuple[float, float]] = deque()  # (when, count) within the patience, counts falling
        self._count = math.inf
        self._others = 0, -math.inf  # a count that another operator chose, and until when it is respected

    def follow(self, count: int, least: int, now: float) -> None:
        """Two operators that have seen different swings want different headroom. The one that wants less gives way."""
        if count > max(self._count, least, self._peaks[0][1] if self._peaks else math.inf):
            self._others = count, now + _SWING_SECONDS
        self._count = count

    def add(self, exact: float, active: bool, sighted: bool, seconds: float, now: float) -> ReplicaRange:
        need = self._with_headroom(exact, min(seconds, 2 * SAMPLE_SECONDS))
        least = max(1, math.ceil(need)) if active else 0
        keep = max(1, math.ceil(need + _SHRINK_MARGIN * math.sqrt(need))) if active else 0
        peak = keep if sighted else math.inf
        while self._peaks and self._peaks[-1][1] <= peak:
            self._peaks.pop()
        self._peaks.append((now, peak))
        while self._peaks[0][0] < now - self._patience:
            self._peaks.popleft()
        theirs, until = self._others
        return ReplicaRange(least, max(self._peaks[0][1], theirs if now < until else 0))

    def _with_headroom(self, exact: float, seconds: float) -> float:
        """A worker comes minutes after it is asked for, so a load that jumps needs more to spare than an even one."""
        self._age += seconds
        self._smooth = _blend(self._smooth, exact, seconds / min(_SMOOTHING_SECONDS, self._patience))
        if self._age < 3 * _SMOOTHING_SECONDS:  # an operator's start is no swing
            self._usual = self._smooth
        self._usual = _blend(self._usual, self._smooth, seconds / _USUAL_SECONDS)
        self._swing = _blend(self._swing, abs(self._smooth - self._usual), seconds / min(self._age, _SWING_SECONDS))
        return self._smooth + min(_HEADROOM_SWINGS * self._swing, _MOST_HEADROOM * self._smooth)


def _blend(old: float, new: float, time_constants: float) -> float:
    return new + (old - new) * math.exp(-time_constants)
