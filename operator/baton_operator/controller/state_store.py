"""Keeps a pool's stored state in a ConfigMap. Each write is a compare-and-swap, so no update is lost."""

from msgspec import structs

from baton.config.spec import PoolSpec
from baton.protocol.admin import PoolState
from baton.protocol.pool_state import decode, encode, merge, prune_adapter_commits
from baton.utils.errors import BatonError
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.owned_objects import OwnedObjects
from baton_operator.resources import objects
from baton_operator.resources.objects import Object, PoolRef, display_name, is_outdated, is_owned, is_terminating
from baton_operator.resources.pods import STATE_KEY
from baton_operator.resources.render import render_state
from baton_operator.status.diagnosis import ConditionReason, pod_faults

RESTORE_FAILED = "RestoreFailed"
_ATTEMPTS = 5


class StoredState:
    """The stored state as one reconcile sees it."""

    def __init__(self, owned: OwnedObjects) -> None:
        self._owned, self._pool = owned, owned.pool
        self._live = owned.get("ConfigMap", self._pool.state_map)
        self._unreadable: str | None = None
        try:
            self.state = _state_in(self._live, self._pool)
        except BatonError as error:
            self.state, self._unreadable = PoolState(), str(error)

    def update(self, spec: PoolSpec, reports: RouterReports) -> ConditionReason | None:
        """Store what routers report, and drop the commits of adapters that have gone. Return why workers cannot serve.

        A pool that runs without the ConfigMap may have a state all the same. No new worker becomes ready until the
        ConfigMap exists, so it is made only when the routers have reported that state.
        """
        if self._unreadable:
            return ConditionReason(RESTORE_FAILED, self._unreadable)
        if not self._live and self._owned.pods and not reports.has_all_states and not self._old_workers_fail():
            if not reports.report_error:
                return None
            return ConditionReason(
                "NoReports", f"Storing the pool's state needs each router's report: {reports.report_error}"
            )
        state = merge(self.state, PoolState(admin=reports.admin))
        if (pruned := prune_adapter_commits(state, spec.model.adapters)) != state:
            state = structs.replace(pruned, version=state.version + 1)
        if state is not self.state:
            try:
                self._owned.kube.apply(render_state(self._pool, encode(state)), self._live)
            except ApiError as error:
                if error.is_conflict:
                    raise
                return ConditionReason("Rejected", f"ConfigMap {self._pool.state_map} was refused: {error}")
            self.state = state
        return self._restore_fault(reports)

    def _old_workers_fail(self) -> bool:
        """Whether every old decode pod is failing, so that none will report the state.

        Unschedulable pods do not count, since they may still start.
        """
        old = [pod for pod in self._owned.pods if is_outdated(pod) and objects.role_of(pod) == "decode"]
        faults = [None if is_terminating(pod) else next(pod_faults(pod), None) for pod in old]
        return bool(old) and all(fault and fault.name != "NoRoom" for fault in faults)

    def _restore_fault(self, reports: RouterReports) -> ConditionReason | None:
        if reports.restore_error:
            return ConditionReason(
                RESTORE_FAILED, f"A worker cannot take the state that /admin/ has set: {reports.restore_error}"
            )
        waiting = any(group.role == "decode" and group.pods and not group.ready for group in self._owned.groups)
        if waiting and reports.link_error:
            return ConditionReason(
                RESTORE_FAILED, f"The operator cannot give a router the pool's state: {reports.link_error}"
            )
        return None


def store_proposal(kube: KubeClient, pool: PoolRef, spec: PoolSpec, proposal: PoolState) -> PoolState:
    """Merge a router's proposal, and return what is then stored. Only a full state recreates a missing ConfigMap."""
    proposal = prune_adapter_commits(proposal, spec.model.adapters)
    for _ in range(_ATTEMPTS):
        stored = _state_in(live := kube.get("ConfigMap", pool.namespace, pool.state_map), pool)
        if not (live or proposal.version) or (state := merge(stored, proposal)) is stored:
            return stored
        try:
            kube.apply(render_state(pool, encode(state)), live)
            return state
        except ApiError as error:
            if not error.is_conflict:
                raise
    raise BatonError(f"ConfigMap {pool.state_map} keeps changing")


def _state_in(live: Object | None, pool: PoolRef) -> PoolState:
    if not live:
        return PoolState()
    if not is_owned(live, pool):
        raise BatonError(f"This pool needs the name of {display_name(live)}, which it does not own")
    return decode(live.get("data", {}).get(STATE_KEY, ""), display_name(live))
