"""Schedules an encoder, which has no KV cache: each step packs whole jobs, round-robin over API keys and requests."""

from collections import Counter
from collections.abc import Callable, Iterable

from baton.engine.plan import SequenceSegment, StepPlan, StepResult
from baton.protocol.job import Admitted, Event, Job, Tokens
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad

_Owner = tuple[str, str]  # an API key's tenant, and one of its requests or ""


class EncoderScheduler:
    retractions = 0

    def __init__(self, batch_tokens: int, step_cost: StepCostModel) -> None:
        self.waiting: dict[str, Job] = {}  # by id. The frontend bounds their number.
        self.running: list[Job] = []  # a segment's sequence number is its job's index here
        self.step_cost = step_cost
        self.events: list[tuple[str, Event]] = []
        self._batch_tokens = batch_tokens
        self._computed = 0  # tokens
        self._last_served: dict[_Owner, int] = {}  # `_computed` at that time, for the owners of waiting jobs

    def admit(self) -> tuple[()]:
        """Fills the next step. It returns no sequence, since no job needs pages."""
        tokens = 0
        for job in self._fair_order():
            if self.running and tokens + len(job.prompt) > self._batch_tokens:
                break
            self.running.append(self.waiting.pop(job.id))
            self.events.append((job.id, Admitted(0)))
            tokens += len(job.prompt)
        return ()

    def plan(self) -> StepPlan:
        return StepPlan([SequenceSegment(number, 0, job.prompt, []) for number, job in enumerate(self.running)])

    def complete(self, plan: StepPlan, result: StepResult) -> None:
        jobs, self.running = self.running, []
        self._computed += sum(len(job.prompt) for job in jobs)
        served = self._last_served | {owner: self._computed for job in jobs for owner in _owners(job)}
        self._last_served = {owner: served.get(owner, 0) for job in self.waiting.values() for owner in _owners(job)}
        self.events += [(job.id, Tokens([], "stop", hidden=result.hidden[number])) for number, job in enumerate(jobs)]

    def load(self) -> EngineLoad:
        return EngineLoad(
            running=len(self.running),
            waiting=len(self.waiting),
            prompt_tokens_computed=self._computed,
            queued_tokens=sum(len(job.prompt) for job in self.waiting.values()),
            step_cost=self.step_cost,
        )

    def _fair_order(self) -> list[Job]:
        """One job of each API key in turn. Within a key, the lower `priority`, and then one of each request in turn."""
        jobs = self._round_robin(self.waiting.values(), lambda job: job.owner)
        return self._round_robin(sorted(jobs, key=lambda job: job.priority), lambda job: (job.tenant, ""))

    def _round_robin(self, jobs: Iterable[Job], owner_of: Callable[[Job], _Owner]) -> list[Job]:
        """Every owner's first job comes before any second one. The owner that was served longest ago is first."""
        counts = Counter[_Owner]()

        def rank(job: Job) -> tuple[int, int]:
            counts[owner := owner_of(job)] += 1
            return counts[owner], self._last_served.get(owner, 0)

        return sorted(jobs, key=rank)


def _owners(job: Job) -> tuple[_Owner, _Owner]:
    return (job.tenant, ""), job.owner
