"""From a pool's spec, its routers' findings and its pods to what the rollout planner should aim for."""

from baton.core.spec import ROLES, PoolSpec, Role
from baton_operator.autoscaler import Need
from baton_operator.findings import Findings
from baton_operator.groups import Group
from baton_operator.objects import RELEASE_ANNOTATION, Object, digest
from baton_operator.pods import variables_of
from baton_operator.rollout import Counts, Goal


def model_without_prefill(body: Object, spec: PoolSpec, revision: str, findings: Findings) -> str | None:
    """A digest of the pool's model, once a worker has said that it writes no answers. The status remembers it."""
    model = digest([spec.model.source, spec.model.revision, spec.model.config_overrides])[:16]
    known = revision in findings.writing_nothing or body.get("status", {}).get("withoutPrefill") == model
    return model if known else None


def desired_counts(body: Object, spec: PoolSpec, groups: list[Group], findings: Findings) -> Counts:
    """The autoscaler's last choice is in the status, so a restart loses nothing and `spec` is never written."""

    def present(role: Role) -> int:
        running = sum(group.replicas for group in groups if group.role == role)
        return int(body.get("status", {}).get(role, {}).get("desired", max(running, 1)))

    return {role: findings.needs.get(role, Need()).applied_to(present(role), spec, role) for role in ROLES}


def goal_of(
    spec: PoolSpec, revision: str, desired: Counts, groups: list[Group], routers: list[Object], release: str
) -> Goal:
    """`routers` are the living pods. Workers wait for those that could not work with the change."""
    roles = frozenset(role for role in ROLES if spec.workers(role).most_replicas)
    has_prefill = any(group.replicas for group in groups if group.role == "prefill")
    if "prefill" not in roles and has_prefill and any("BATON_PREFILL" in variables_of(pod) for pod in routers):
        desired = desired | {"prefill": 1}
    outdated = any(pod["metadata"].get("annotations", {}).get(RELEASE_ANNOTATION) != release for pod in routers)
    return Goal(revision, desired, roles, spec.rollout.max_surge, paused=outdated)
