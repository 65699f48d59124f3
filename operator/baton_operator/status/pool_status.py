"""Computes a pool's status and its Ready, Progressing and Degraded conditions from its observed state."""

from dataclasses import dataclass, field

from baton.config.settings import HTTP_PORT
from baton.config.spec import ROLES, PoolSpec
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.resources.objects import COMPONENTS, Object, PoolRef, condition
from baton_operator.rollout.replica_counts import ReplicaCounts, find, older_revisions
from baton_operator.status.diagnosis import ConditionReason

MAX_MESSAGE = 1000


@dataclass(frozen=True)
class ObservedState:
    body: Object
    spec: PoolSpec | None  # None when it could not be read, and `fault` then says why
    revision: str
    groups: list[ReplicaCounts]
    desired: dict[str, int]  # of each role, and of routers
    fault: ConditionReason | None = None
    activity: ConditionReason | None = None  # what the pods that are not ready are busy with
    reports: RouterReports = field(default_factory=RouterReports)
    without_prefill: str | None = None
    slow_path: ConditionReason | None = None

    def ready(self, part: str) -> int:
        return sum(group.ready for group in self.groups if group.role == part)

    def current(self, part: str) -> ReplicaCounts:
        """The counts of this component at the current revision. Routers have no revision."""
        groups = [group for group in self.groups if not group.outdated]
        return find(groups, "" if part == "router" else self.revision, part)

    @property
    def older(self) -> set[str]:
        return older_revisions(self.groups, self.revision)


def pool_status(observed: ObservedState, now: str) -> Object:
    body, pool = observed.body, PoolRef.of(observed.body)
    status = {"observedGeneration": body["metadata"]["generation"], "url": f"http://{pool.host('router')}:{HTTP_PORT}"}
    kept = ("operator", "adminKeySecretName", "model")
    status |= {name: value for name, value in body.get("status", {}).items() if name in kept}
    if observed.spec:
        status["adminKeySecretName"] = pool.admin_secret(observed.spec)
    known = {"model": observed.reports.model, "revision": observed.revision, "withoutPrefill": observed.without_prefill}
    status |= {name: value for name, value in known.items() if value}
    for part in COMPONENTS:
        updated = observed.current(part).updated
        status[part] = {"desired": observed.desired[part], "ready": observed.ready(part), "updated": updated}
    # Drop the transfer speed that older workers measured, once they are gone.
    rolled_out = condition(body, "Progressing").get("reason") == "RollingOut" and not observed.older
    if transfer := observed.reports.transfer_status(None if rolled_out else body.get("status", {}).get("transfer")):
        status["transfer"] = transfer
    status["conditions"] = [
        _condition(body, "Ready", *_readiness(observed), now),
        _condition(body, "Progressing", *_progress(observed), now),
        _condition(body, "Degraded", *_degradation(observed), now),
    ]
    return status


def _readiness(observed: ObservedState) -> tuple[bool, ConditionReason]:
    """Ready means that a request to the pool's URL is answered, by whichever revision."""
    fault, spec = observed.fault, observed.spec
    if fault and fault.name == "Conflict":
        return False, fault
    may_sleep = [role for role in ROLES if spec and spec.workers(role).scales_to_zero]
    if observed.ready("router"):
        if any(_serves(observed, revision) for revision in {observed.revision, *observed.older}):
            return True, ConditionReason("Serving", _counts(observed))
        if _can_scale_from_zero(observed):
            if all(observed.desired[role] for role in may_sleep):
                return True, ConditionReason("Waking", f"Requests are held. {_counts(observed)}")
            return True, ConditionReason("Asleep", "A request will start the workers, and wait for them")
    if fault:
        return False, fault
    for part in ("decode", "router"):
        if not observed.desired[part] and part not in may_sleep:
            return False, ConditionReason("ScaledToZero", f"spec.{part}.replicas is 0")
    return False, ConditionReason("Starting", _counts(observed))


def _serves(observed: ObservedState, revision: str) -> bool:
    prefill, decode = (find(observed.groups, revision, role) for role in ROLES)
    spec = observed.spec
    if not spec:
        alone = not prefill.replicas
    else:  # Decode can serve alone under `auto`, but a new pool is not ready until both roles are.
        may_lack = spec.prefill.scales_to_zero or bool(observed.older)
        alone = not spec.prefill.replica_limit or (spec.routing.disaggregate == "auto" and may_lack)
    return decode.ready > 0 and (prefill.ready > 0 or alone)


def _can_scale_from_zero(observed: ObservedState) -> bool:
    spec = observed.spec
    if not spec or not spec.waits_for_workers or (observed.fault and observed.fault.name == "NoReports"):
        return False

    def can_start(revision: str) -> bool:
        parts = [(find(observed.groups, revision, role), spec.workers(role)) for role in ROLES]
        return all(each.ready or (each.proven and own.scales_to_zero) for each, own in parts if own.replica_limit)

    usable = observed.older if spec.rollout.max_surge else set()
    if not observed.fault:
        usable.add(observed.revision)
    return spec.decode.replica_limit > 0 and any(map(can_start, usable))


def _progress(observed: ObservedState) -> tuple[bool, ConditionReason]:
    if fault := observed.fault:
        return False, fault._replace(message=_joined(_surge_note(observed), fault.message))
    upgrading = any(group.outdated for group in observed.groups)
    if observed.older or upgrading:
        older = "The previous release's routers and workers" if upgrading else "Older workers"
        message = f"{older} are removed as those of revision {observed.revision} become ready"
        return True, ConditionReason("RollingOut", _joined(_activity(observed), message, _surge_note(observed)))
    current = [observed.current(part) for part in COMPONENTS]
    if all(group.settled and group.replicas == observed.desired[group.role] for group in current):
        return False, ConditionReason("Complete", f"Revision {observed.revision} runs as specified")
    return True, ConditionReason("WaitingForPods", _counts(observed))


def _degradation(observed: ObservedState) -> tuple[bool | None, ConditionReason]:
    if observed.slow_path:
        return True, observed.slow_path
    if observed.reports.model:
        return False, ConditionReason("NoSlowPath", "No worker reports a slower path")
    # An operator or a router that has just started has heard nothing, although the workers have not changed.
    before = condition(observed.body, "Degraded")
    if before.get("status") in ("True", "False") and observed.ready("decode"):
        return before["status"] == "True", ConditionReason(before["reason"], before["message"])
    return None, ConditionReason("NotReported", "No ready decode worker has reported")


def _surge_note(observed: ObservedState) -> str:
    if not observed.spec or not observed.older:
        return ""
    if observed.spec.rollout.max_surge:
        no_space = observed.fault and observed.fault.name == "NoRoom"
        return "The rollout's surge does not fit: free some resources, or set rollout.maxSurge to 0" if no_space else ""
    short = [f"{lack} {role}" for role in ROLES if (lack := observed.desired[role] - observed.ready(role)) > 0]
    return f"With maxSurge 0 old workers go first, and the pool is short of {' and '.join(short)}" if short else ""


def _counts(observed: ObservedState) -> str:
    counts = ", ".join(f"{part} {observed.ready(part)}/{observed.desired[part]}" for part in COMPONENTS)
    return _joined(_activity(observed), f"Ready pods: {counts}")


def _activity(observed: ObservedState) -> str:
    return observed.activity.message if observed.activity else ""


def _joined(*sentences: str) -> str:
    *first, last = filter(None, sentences)
    return " ".join([*(each if each.endswith(".") else f"{each}." for each in first), last])


def _condition(body: Object, kind: str, holds: bool | None, reason: ConditionReason, now: str) -> Object:
    before, status = condition(body, kind), "Unknown" if holds is None else str(holds)
    return {
        "type": kind,
        "status": status,
        "reason": reason.name,
        "message": reason.message[:MAX_MESSAGE],
        "observedGeneration": body["metadata"]["generation"],
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == status else now,
    }
