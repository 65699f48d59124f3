"""Either role, with cache tiers under it. The role hears of an admission only when the tiers have given their part."""

from functools import partial

from baton.engine.kv_cache.tiers.manager import TierManager
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.wire import Dispatch
from baton.worker.core.connector import Role, WrappedRole


class TieredRole(WrappedRole):
    def __init__(self, role: Role, tiers: TierManager) -> None:
        super().__init__(role)
        self._tiers = tiers
        self._keep_tokens: dict[str, int] = {}  # by job id

    def submit(self, dispatch: Dispatch) -> Sequence:
        self._keep_tokens[dispatch.job.id] = dispatch.keep_tokens
        self._tiers.look_up(sequence := self._role.submit(dispatch))
        return sequence

    def close(self, job_id: str) -> None:
        del self._keep_tokens[job_id]
        self._role.close(job_id)
        self._tiers.forget(job_id)

    def admitted(self, sequence: Sequence) -> None:
        self._tiers.fill(sequence, self._keep_tokens[sequence.job.id], partial(self._role.admitted, sequence))

    def hooks(self, plan: StepPlan) -> LayerHooks | None:
        return self._tiers.hooks(plan, self._role.hooks)
