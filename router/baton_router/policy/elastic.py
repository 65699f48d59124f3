"""Elastic roles: when a prefill worker takes streams, and when it hands them back.

How many prefill workers the prompts need is worked out at each tick. The others are spare.

    needed = busy / 0.7 + backlog / (TTFT target / 2)

`busy` is the seconds per second that prefill workers without streams have lately spent on prompts, and `backlog` is the
seconds of work in all prefill workers' queues. `needed` rises at once, and falls with a half-life of 2 s. It is rounded
up while prompts are late. The workers with the most streams stay spare, so routers that see the same statuses agree.
A worker's pressure with one more job is

    pressure = max(step / (limit * ITL target), sequences / max_requests, pages / (0.9 * pool))

`step` is its predicted decode-only step. `limit` is lower on prefill, which must also fit its own prompts' chunks.

    lend a job to a spare worker if   pressure(decode) > 0.75  and  pressure(spare) < pressure(decode)
    move a stream to decode if        its worker is not spare  and  pressure(decode) <= 1  and  pause <= ITL target

A longer pause costs the stream its target. That is accepted only while prompts are late, and if a few such moves free
a whole worker. Streams move only from prefill to decode, so none can bounce.

Workers that share cores gain no speed from splitting a batch, so between them only slots and pages count, and a job is
lent only above a pressure of 1.
"""

import math
from collections.abc import Iterable

from msgspec import structs

from baton.config.spec import DEFAULT_FIRST_TOKEN_MS
from baton.protocol.job import Job
from baton.protocol.step_cost import NO_TARGET
from baton.protocol.wire import RESERVED_DECODE_TOKENS
from baton_router.policy.disaggregation import RoutingConfig, prefill_share
from baton_router.policy.load_balancing import CandidateWorker
from baton_router.workers.state import WorkerState

_UTILISATION = 0.7  # of the prefill workers that are not spare
_BUSY_HALF_LIFE_SECONDS, _NEEDED_HALF_LIFE_SECONDS = 1.0, 2.0
_DEFAULT_TTFT_SECONDS = DEFAULT_FIRST_TOKEN_MS / 1000
_DEFAULT_ITL_STEPS = 4  # With no ITL target, so many steps of a single stream stand for one.
_STEP_LIMITS = {"prefill": 0.55, "decode": 0.75}  # as shares of the ITL target
_PAGES_LIMIT = 0.9
_LEND_ABOVE = 0.75
_FEW_STREAMS = 1 / 8  # of a worker's slots
_MIN_FITTED_STREAMS = 8  # The step of a smaller batch says too little about what one more stream costs.
_MIN_SHARE = 0.08  # of its time, that a worker gives to prompts however slow its streams are
_PAUSE_STEPS = 3  # of decode: the one that runs, the one that is launched behind it, and the stream's own


class RoleBalancer:
    """Follows the demand for prefill, and sets `spare` and `prefill_share` on the prefill workers."""

    def __init__(self, policy: RoutingConfig) -> None:
        self.spare: list[WorkerState] = []  # those with the most streams first
        self.spare_with_streams = 0
        self.recalled: list[WorkerState] = []  # They have streams and are not spare. Those with the fewest come first.
        self.prompts_are_late = False
        self._policy = policy
        self._busy = self._needed = 0.0
        self._last_tick: float | None = None

    def tick(self, prefills: list[WorkerState], now: float) -> None:
        elapsed, self._last_tick = 0.0 if self._last_tick is None else now - self._last_tick, now
        worked = backlog = 0.0
        for worker in prefills:
            load, share = worker.status.load, 1.0
            if worker.streams:
                target, position = self._policy.itl_target or NO_TARGET, int(load.step_cost.mean_position)
                share = max(prefill_share(load.step_cost, target, position), _MIN_SHARE)
            elif worker.counted_tokens is not None:
                worked += (load.prompt_tokens_computed - worker.counted_tokens) * load.step_cost.mean_token_seconds
            backlog += worker.queued_tokens * load.step_cost.mean_token_seconds
            worker.counted_tokens, worker.prefill_share, worker.spare = load.prompt_tokens_computed, share, False
        if elapsed > 0:
            self._busy += (worked / elapsed - self._busy) * (1 - 0.5 ** (elapsed / _BUSY_HALF_LIFE_SECONDS))
        catching_up = backlog / ((self._policy.ttft_target or _DEFAULT_TTFT_SECONDS) / 2)
        fading = self._needed * 0.5 ** (elapsed / _NEEDED_HALF_LIFE_SECONDS)
        ready = [each for each in prefills if each.ready and not each.stale]
        self._needed = min(max(self._busy / _UTILISATION + catching_up, fading), len(ready))
        self.prompts_are_late = catching_up > sum(each.prefill_share for each in ready)

        able = [each for each in ready if each.status.streams is not None]
        able.sort(key=lambda each: (-each.streams, each.status.id))
        needed = math.ceil(self._needed) if self.prompts_are_late else math.floor(self._needed + 0.5)
        count = len(ready) - needed if self._policy.lends else 0
        self.spare, self.recalled = able[:count], [each for each in reversed(able[count:]) if each.streams]
        self.spare_with_streams = sum(each.streams > 0 for each in self.spare)
        for worker in self.spare:
            worker.spare = True


def may_lend(job: Job, decode: WorkerState, policy: RoutingConfig) -> bool:
    """Whether to look for a spare worker. Embeddings have no stream, and the rest may need what only decode has."""
    return not (job.inputs or job.media or job.processor) and pressure(decode, job, policy) > _LEND_ABOVE


def choose_spare(
    job: Job, decode: WorkerState, spare: Iterable[CandidateWorker], policy: RoutingConfig
) -> CandidateWorker | None:
    """The spare worker that should serve the job in place of `decode`. Those that already have streams fill first."""
    context = min(len(job.prompt) + job.max_tokens, decode.status.context_tokens)
    decode_pressure = pressure(decode, job, policy)
    decode_capacity_pressure = pressure(decode, job, policy, with_step=False)
    choices = []
    for each in spare:
        worker, shares_cores = each.worker, each.worker.shares_cores_with(decode)
        if worker.version != decode.version or worker.status.context_tokens < context:
            continue
        if not _fits_chunks(worker, policy):
            continue
        own = max(pressure(worker, job, policy, not shares_cores), _ttft_pressure(each, job, policy))
        if (decode_capacity_pressure > max(own, 1)) if shares_cores else decode_pressure > own:
            choices.append((max(own, _LEND_ABOVE), not worker.streams, each.decode_cost(colocated=True), each))
    return min(choices, key=lambda choice: choice[:3])[3] if choices else None


def may_move(job: Job, source: WorkerState, decode: WorkerState, policy: RoutingConfig, late: bool) -> bool:
    """Whether `decode` should take this stream from a prefill worker that is not spare."""
    if pressure(decode, job, policy, not source.shares_cores_with(decode)) > 1:
        return False
    pause = _PAUSE_STEPS * _step_seconds(decode, len(job.choices))
    if policy.itl_target is None or pause <= policy.itl_target:
        return True
    return late and source.streams <= _FEW_STREAMS * source.status.max_requests


def pressure(worker: WorkerState, job: Job, policy: RoutingConfig, with_step: bool = True) -> float:
    """How full the worker would be with this job, where 1 is as full as it should get."""
    status, load, added = worker.status, worker.status.load, len(job.choices)
    highest = (worker.requests + added) / status.max_requests if status.max_requests else 0.0
    if load.pages.total:
        tokens = len(job.prompt) + sum(map(len, job.choices)) + added * min(job.max_tokens, RESERVED_DECODE_TOKENS)
        whole = -(-tokens // status.page_size)
        own = sum(min(whole, added * (window + 1)) if window else whole for window in status.window_pages)
        typical = load.pages.in_use / load.running if load.running else own  # of a sequence that it has not admitted
        pages = load.pages.in_use + load.pages.quarantined + (worker.requests - load.running) * typical + own
        highest = max(highest, pages / (_PAGES_LIMIT * load.pages.total))
    if with_step and (target := policy.itl_target or _DEFAULT_ITL_STEPS * status.idle_step_seconds):
        highest = max(highest, _step_seconds(worker, added) / (_STEP_LIMITS[status.role] * target))
    return highest


def _step_seconds(worker: WorkerState, added: int) -> float:
    """Its decode-only step with `added` more streams, from a line through its first step and its latest."""
    status, cost = worker.status, worker.status.load.step_cost
    is_prefill, idle = status.role == "prefill", status.idle_step_seconds or cost.step_seconds
    measured = min(status.load.running, status.streams or 0) if is_prefill else status.load.running
    step = cost.step_seconds if measured else idle
    per_stream = max(cost.token_seconds, (step - idle) / max(measured, _MIN_FITTED_STREAMS))
    return step + ((worker.streams if is_prefill else worker.requests) + added - measured) * per_stream


def _fits_chunks(spare: WorkerState, policy: RoutingConfig) -> bool:
    """Whether its streams could share a step with a prompt. A lent job is always prefilled on that worker."""
    cost = structs.replace(spare.status.load.step_cost, step_seconds=_step_seconds(spare, 0))
    return cost.allows_chunks(policy.itl_target or NO_TARGET, int(cost.mean_position))


def _ttft_pressure(spare: CandidateWorker, job: Job, policy: RoutingConfig) -> float:
    """The job's predicted TTFT on a spare worker, as a share of the target."""
    worker, cost = spare.worker, spare.worker.status.load.step_cost
    own = cost.span_seconds(spare.cached_tokens, job.longest - spare.cached_tokens)
    seconds = (worker.queued_tokens * cost.mean_token_seconds + own) / worker.prefill_share
    return seconds / (policy.ttft_target or _DEFAULT_TTFT_SECONDS)
