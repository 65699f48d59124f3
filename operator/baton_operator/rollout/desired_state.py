"""Computes the inputs of the rollout planners from a pool's spec, its routers' reports and its pods."""

from baton.config.spec import ROLES, PoolSpec, Role
from baton_operator.autoscaler.policy import ReplicaRange
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.resources.objects import Object, digest, is_outdated
from baton_operator.resources.pods import is_keyless_router, variables_of
from baton_operator.rollout.replica_counts import ReplicaCounts
from baton_operator.rollout.routers import RouterCounts
from baton_operator.rollout.workers import Counts, RolloutTarget


def model_without_prefill(body: Object, spec: PoolSpec, revision: str, reports: RouterReports) -> str | None:
    """A digest of the pool's model, once a worker has reported it as a pooling model. The status remembers it."""
    model = digest([spec.model.source, spec.model.revision, spec.model.config_overrides])[:16]
    known = revision in reports.pooling_revisions or body.get("status", {}).get("withoutPrefill") == model
    return model if known else None


def desired_counts(body: Object, spec: PoolSpec, groups: list[ReplicaCounts], reports: RouterReports) -> Counts:
    """The desired replicas of each role. They are kept in the status, so they survive a restart of the operator."""

    def present(role: Role) -> int:
        running = sum(group.replicas for group in groups if group.role == role)
        return int(body.get("status", {}).get(role, {}).get("desired", max(running, 1)))

    def recommended(role: Role) -> ReplicaRange:
        found = reports.replica_ranges.get(role, ReplicaRange())
        # The load on an earlier release's routers is unknown, so nothing scales down while they serve.
        return ReplicaRange(max(found.minimum, 1)) if any(group.outdated for group in groups) else found

    return {role: recommended(role).clamp(present(role), spec, role) for role in ROLES}


def rollout_target(
    spec: PoolSpec, revision: str, desired: Counts, groups: list[ReplicaCounts], router_pods: list[Object]
) -> RolloutTarget:
    """When prefill is removed, its last worker stays until no router pod is configured to use it."""
    roles = frozenset(role for role in ROLES if spec.workers(role).replica_limit)
    has_prefill = any(group.replicas for group in groups if group.role == "prefill")
    if "prefill" not in roles and has_prefill and any("BATON_PREFILL" in variables_of(pod) for pod in router_pods):
        desired = desired | {"prefill": 1}
    return RolloutTarget(revision, desired, roles, spec.rollout.max_surge)


def router_counts(spec: PoolSpec, groups: list[ReplicaCounts], router_pods: list[Object]) -> RouterCounts:
    routers = [group for group in groups if group.role == "router"]
    old_pods = [pod for pod in router_pods if is_outdated(pod)]
    must_stop = spec.router.api_key_secret_name and any(map(is_keyless_router, old_pods))
    return RouterCounts(
        wanted=spec.router.replicas,
        need_prefill=spec.routing.disaggregate == "always" and spec.prefill.replica_limit > 0,
        old_replicas=0 if must_stop else sum(group.replicas for group in routers if group.outdated),
        old_pods=len(old_pods),
        new_ready=sum(group.ready for group in routers if not group.outdated),
    )
