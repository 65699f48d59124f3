"""From what was seen of a pool to its status."""

from dataclasses import dataclass, field

from baton.config.spec import ROLES, PoolSpec
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.resources.objects import COMPONENTS, Object, condition
from baton_operator.resources.render import Pool
from baton_operator.rollout.replica_counts import ReplicaCounts, find, older_revisions
from baton_operator.status.diagnosis import Reason

MAX_MESSAGE = 1000


@dataclass(frozen=True)
class ObservedState:
    body: Object
    spec: PoolSpec | None  # None when it could not be read, and `fault` then says why
    revision: str
    groups: list[ReplicaCounts]
    desired: dict[str, int]  # of each role, and of routers
    fault: Reason | None = None
    activity: Reason | None = None  # what the pods that are not ready are busy with
    findings: RouterReports = field(default_factory=RouterReports)
    without_prefill: str | None = None

    def ready(self, part: str) -> int:
        return sum(group.ready for group in self.groups if group.role == part)

    def current(self, part: str) -> ReplicaCounts:
        """Routers have no revision."""
        groups = [group for group in self.groups if not group.outdated]
        return find(groups, "" if part == "router" else self.revision, part)

    @property
    def older(self) -> set[str]:
        return older_revisions(self.groups, self.revision)


def pool_status(sight: ObservedState, now: str) -> Object:
    body = sight.body
    status: Object = {"observedGeneration": body["metadata"]["generation"], "url": Pool.of(body).url}
    kept = ("operator", "adminKeySecretName", "model")
    status |= {name: value for name, value in body.get("status", {}).items() if name in kept}
    if sight.spec:
        status["adminKeySecretName"] = Pool.of(body).admin_secret(sight.spec)
    if sight.findings.model:
        status["model"] = sight.findings.model
    if sight.revision:
        status["revision"] = sight.revision
    if sight.without_prefill:
        status["withoutPrefill"] = sight.without_prefill
    for part in COMPONENTS:
        updated = sight.current(part).updated
        status[part] = {"desired": sight.desired[part], "ready": sight.ready(part), "updated": updated}
    # What older workers measured goes with them.
    rolled_out = condition(body, "Progressing").get("reason") == "RollingOut" and not sight.older
    if transfer := sight.findings.transfer_status(None if rolled_out else body.get("status", {}).get("transfer")):
        status["transfer"] = transfer
    status["conditions"] = [
        _condition(body, "Ready", *_readiness(sight), now),
        _condition(body, "Progressing", *_progress(sight), now),
    ]
    return status


def _readiness(sight: ObservedState) -> tuple[bool, Reason]:
    """Ready means that a request to the pool's URL is answered, by whichever revision."""
    fault = sight.fault
    if fault and fault.word == "Conflict":
        return False, fault
    if sight.ready("router") and any(_serves(sight, revision) for revision in {sight.revision, *sight.older}):
        return True, Reason("Serving", _counts(sight))
    if sight.ready("router") and _would_wake(sight):
        if all(sight.desired[role] for role in ROLES if sight.spec and sight.spec.workers(role).scales_to_zero):
            return True, Reason("Waking", f"Requests are held. {_counts(sight)}")
        return True, Reason("Asleep", "A request will start the workers, and wait for them")
    if fault:
        return False, fault
    for part in ("decode", "router"):
        if not sight.desired[part] and not (part == "decode" and sight.spec and sight.spec.decode.scales_to_zero):
            return False, Reason("ScaledToZero", f"spec.{part}.replicas is 0")
    return False, Reason("Starting", _counts(sight))


def _serves(sight: ObservedState, revision: str) -> bool:
    prefill, decode = (find(sight.groups, revision, role) for role in ROLES)
    spec = sight.spec
    if not spec:
        alone = not prefill.replicas
    else:  # Decode can serve alone under `auto`, but a new pool is not ready until it is whole.
        may_lack = spec.prefill.scales_to_zero or bool(sight.older)
        alone = not spec.prefill.replica_limit or (spec.routing.disaggregate == "auto" and may_lack)
    return decode.ready > 0 and (prefill.ready > 0 or alone)


def _would_wake(sight: ObservedState) -> bool:
    spec = sight.spec
    if not spec or not spec.waits_for_workers or (sight.fault and sight.fault.word == "NoReports"):
        return False

    def wakes(revision: str) -> bool:
        parts = [(find(sight.groups, revision, role), spec.workers(role)) for role in ROLES]
        return all(each.ready or (each.proven and own.scales_to_zero) for each, own in parts if own.replica_limit)

    usable = sight.older if spec.rollout.max_surge else set()
    if not sight.fault:
        usable.add(sight.revision)
    return spec.decode.replica_limit > 0 and any(map(wakes, usable))


def _progress(sight: ObservedState) -> tuple[bool, Reason]:
    if fault := sight.fault:
        return False, fault._replace(message=_joined(_of_surge(sight), fault.message))
    upgrading = any(group.outdated for group in sight.groups)
    if sight.older or upgrading:
        older = "The previous release's routers and workers" if upgrading else "Older workers"
        words = f"{older} go as those of revision {sight.revision} become ready"
        return True, Reason("RollingOut", _joined(_activity(sight), words, _of_surge(sight)))
    current = [sight.current(part) for part in COMPONENTS]
    if all(group.settled and group.replicas == sight.desired[group.role] for group in current):
        return False, Reason("Complete", f"Revision {sight.revision} runs as specified")
    return True, Reason("WaitingForPods", _counts(sight))


def _of_surge(sight: ObservedState) -> str:
    if not sight.spec or not sight.older:
        return ""
    if sight.spec.rollout.max_surge:
        lacks_room = sight.fault and sight.fault.word == "NoRoom"
        return "The rollout has no room for its surge: make some, or set rollout.maxSurge to 0" if lacks_room else ""
    short = [f"{lack} {role}" for role in ROLES if (lack := sight.desired[role] - sight.ready(role)) > 0]
    return f"With maxSurge 0 old workers go first, and the pool is short of {' and '.join(short)}" if short else ""


def _counts(sight: ObservedState) -> str:
    counts = ", ".join(f"{part} {sight.ready(part)}/{sight.desired[part]}" for part in COMPONENTS)
    return _joined(_activity(sight), f"Ready pods: {counts}")


def _activity(sight: ObservedState) -> str:
    return sight.activity.message if sight.activity else ""


def _joined(*sentences: str) -> str:
    *first, last = filter(None, sentences)
    return " ".join([*(each if each.endswith(".") else f"{each}." for each in first), last])


def _condition(body: Object, kind: str, holds: bool, reason: Reason, now: str) -> Object:
    before = condition(body, kind)
    return {
        "type": kind,
        "status": str(holds),
        "reason": reason.word,
        "message": reason.message[:MAX_MESSAGE],
        "observedGeneration": body["metadata"]["generation"],
        "lastTransitionTime": before["lastTransitionTime"] if before.get("status") == str(holds) else now,
    }
