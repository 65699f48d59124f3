"""A pool's stored state, in a ConfigMap. Each write names the version that it has read, so none is lost."""

from msgspec import structs

from baton.config.spec import PoolSpec
from baton.protocol.admin import PoolState
from baton.protocol.pool_state import decode, encode, merge, prune_adapter_commits
from baton.utils.errors import BatonError
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.owned_objects import OwnedObjects
from baton_operator.resources.objects import REVISION_LABEL, ROLE_LABEL, Object, is_outdated, is_owned, title
from baton_operator.resources.pods import STATE_KEY
from baton_operator.resources.render import Pool, render_state
from baton_operator.status.diagnosis import Reason, diagnose

RESTORE_FAILED = "RestoreFailed"
_ATTEMPTS = 5


class StoredState:
    """One pass's view of it."""

    def __init__(self, cluster: KubeClient, holdings: OwnedObjects, pool: Pool) -> None:
        self._cluster, self._holdings, self._pool = cluster, holdings, pool
        self._live = holdings.get("ConfigMap", pool.state_map)
        self._unreadable: str | None = None
        try:
            self.state = _state_in(self._live, pool)
        except BatonError as error:
            self.state, self._unreadable = PoolState(), str(error)

    def update(self, spec: PoolSpec, findings: RouterReports) -> Reason | None:
        """Store what routers report, and drop the commits of adapters that have gone. Return why workers cannot serve.

        A pool that runs without the ConfigMap may have a state all the same. No new worker becomes ready until the
        ConfigMap exists, so it is made only when the routers have said what that state is.
        """
        if self._unreadable:
            return Reason(RESTORE_FAILED, self._unreadable)
        if not self._live and self._holdings.pods and not findings.has_all_states and not self._old_workers_fail():
            if not findings.unreachable:
                return None
            return Reason("NoReports", f"Storing the pool's state needs each router's report: {findings.unreachable}")
        state = merge(self.state, PoolState(admin=findings.admin))
        if (pruned := prune_adapter_commits(state, spec.model.adapters)) != state:
            state = structs.replace(pruned, version=state.version + 1)
        if state is not self.state:
            try:
                self._cluster.apply(render_state(self._pool, encode(state)), self._live)
            except ApiError as error:
                if error.status in (404, 409):
                    raise
                return Reason("Rejected", f"ConfigMap {self._pool.state_map} was refused: {error}")
            self.state = state
        return self._why_unrestored(findings)

    def _old_workers_fail(self) -> bool:
        """Whether every old decode pod is failing, so that none will report the state.

        Unschedulable pods do not count, since they may still start.
        """
        old = [pod for pod in self._holdings.pods if is_outdated(pod) and _label(pod, ROLE_LABEL) == "decode"]
        faults = [diagnose([], [pod], _label(pod, REVISION_LABEL), RouterReports()) for pod in old]
        return bool(old) and all(fault and fault.word != "NoRoom" for fault in faults)

    def _why_unrestored(self, findings: RouterReports) -> Reason | None:
        if findings.unrestored:
            return Reason(RESTORE_FAILED, f"A worker cannot take the state that /admin/ has set: {findings.unrestored}")
        waiting = any(group.role == "decode" and group.pods and not group.ready for group in self._holdings.groups)
        if waiting and findings.unlinked:
            return Reason(RESTORE_FAILED, f"The operator cannot give a router the pool's state: {findings.unlinked}")
        return None


def store(cluster: KubeClient, pool: Pool, spec: PoolSpec, proposal: PoolState) -> PoolState:
    """Merge a router's proposal, and return what is then stored. Only a whole state replaces a missing ConfigMap."""
    proposal = prune_adapter_commits(proposal, spec.model.adapters)
    for _ in range(_ATTEMPTS):
        stored = _state_in(live := cluster.get("ConfigMap", pool.namespace, pool.state_map), pool)
        if not (live or proposal.version) or (state := merge(stored, proposal)) is stored:
            return stored
        try:
            cluster.apply(render_state(pool, encode(state)), live)
            return state
        except ApiError as error:
            if error.status not in (404, 409):
                raise
    raise BatonError(f"ConfigMap {pool.state_map} keeps changing")


def _label(pod: Object, name: str) -> str:
    return str(pod["metadata"]["labels"].get(name, ""))


def _state_in(live: Object | None, pool: Pool) -> PoolState:
    if not live:
        return PoolState()
    if not is_owned(live, {"metadata": {"uid": pool.uid}}):
        raise BatonError(f"This pool needs the name of {title(live)}, which it does not own")
    return decode(live.get("data", {}).get(STATE_KEY, ""), title(live))
