"""From a pool's spec, its routers' findings and its pods to what the rollout planner should aim for."""

from baton.config.spec import ROLES, PoolSpec, Role
from baton_operator.autoscaler.policy import ReplicaRange
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.resources.objects import Object, digest, is_outdated
from baton_operator.resources.pods import is_open_router, variables_of
from baton_operator.rollout.replica_counts import ReplicaCounts
from baton_operator.rollout.routers import RouterCounts
from baton_operator.rollout.workers import Counts, RolloutTarget


def model_without_prefill(body: Object, spec: PoolSpec, revision: str, findings: RouterReports) -> str | None:
    """A digest of the pool's model, once a worker has said that it writes no answers. The status remembers it."""
    model = digest([spec.model.source, spec.model.revision, spec.model.config_overrides])[:16]
    known = revision in findings.writing_nothing or body.get("status", {}).get("withoutPrefill") == model
    return model if known else None


def desired_counts(body: Object, spec: PoolSpec, groups: list[ReplicaCounts], findings: RouterReports) -> Counts:
    """The autoscaler's last choice is in the status, so a restart loses nothing and `spec` is never written."""

    def present(role: Role) -> int:
        running = sum(group.replicas for group in groups if group.role == role)
        return int(body.get("status", {}).get(role, {}).get("desired", max(running, 1)))

    def need(role: Role) -> ReplicaRange:
        found = findings.needs.get(role, ReplicaRange())
        # The load on an earlier release's routers is unknown, so nothing shrinks or sleeps while they serve.
        return ReplicaRange(max(found.least, 1)) if any(group.outdated for group in groups) else found

    return {role: need(role).applied_to(present(role), spec, role) for role in ROLES}


def goal_of(
    spec: PoolSpec, revision: str, desired: Counts, groups: list[ReplicaCounts], routers: list[Object]
) -> RolloutTarget:
    """`routers` are the living pods. The last prefill worker waits for those that need it."""
    roles = frozenset(role for role in ROLES if spec.workers(role).replica_limit)
    has_prefill = any(group.replicas for group in groups if group.role == "prefill")
    if "prefill" not in roles and has_prefill and any("BATON_PREFILL" in variables_of(pod) for pod in routers):
        desired = desired | {"prefill": 1}
    return RolloutTarget(revision, desired, roles, spec.rollout.max_surge)


def routers_of(spec: PoolSpec, groups: list[ReplicaCounts], pods: list[Object]) -> RouterCounts:
    """`pods` are the living routers."""
    routers = [group for group in groups if group.role == "router"]
    old_pods = [pod for pod in pods if is_outdated(pod)]
    must_stop = spec.router.api_key_secret_name and any(map(is_open_router, old_pods))
    return RouterCounts(
        wanted=spec.router.replicas,
        need_prefill=spec.routing.disaggregate == "always" and spec.prefill.replica_limit > 0,
        old_replicas=0 if must_stop else sum(group.replicas for group in routers if group.outdated),
        old_pods=len(old_pods),
        new_ready=sum(group.ready for group in routers if not group.outdated),
    )
