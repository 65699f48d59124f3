"""What a pool's Deployments say: which revisions serve, and which may go."""

from dataclasses import dataclass

from baton.core.spec import ROLES
from baton_operator.objects import REVISION_LABEL, ROLE_LABEL, Object, condition


@dataclass(frozen=True)
class Group:
    """The pods of one Deployment."""

    name: str
    role: str
    revision: str  # empty for routers
    desired: int
    ready: int
    updated: int  # made from the Deployment's present template
    settled: bool  # every pod is updated and has been ready for a while, and there is no other
    has_run: bool  # it settled once, whatever has happened to its pods since

    @classmethod
    def of(cls, deployment: Object) -> "Group":
        status, desired = deployment.get("status", {}), deployment["spec"]["replicas"]
        selector = deployment["spec"]["selector"]["matchLabels"]  # unlike a label, it cannot be edited
        seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")}
        return cls(
            name=deployment["metadata"]["name"],
            role=selector.get(ROLE_LABEL, ""),
            revision=selector.get(REVISION_LABEL, ""),
            desired=desired,
            ready=status.get("readyReplicas", 0),
            updated=status.get("updatedReplicas", 0),
            settled=seen and counts == {desired},
            has_run=condition(deployment, "Progressing").get("reason") == "NewReplicaSetAvailable",
        )


def workers_of(groups: list[Group], revision: str) -> list[Group]:
    """Prefill, then decode; or nothing, if one of them is missing."""
    found = {group.role: group for group in groups if group.revision == revision}
    return [found[role] for role in ROLES] if found.keys() >= set(ROLES) else []


def serves(groups: list[Group], revision: str) -> bool:
    match workers_of(groups, revision):
        case [prefill, decode]:
            return decode.ready > 0 and (prefill.ready > 0 or prefill.desired == 0)
    return False


def is_settled(groups: list[Group], revision: str) -> bool:
    workers = workers_of(groups, revision)
    return bool(workers) and all(group.settled for group in workers)


def superseded(groups: list[Group], revision: str) -> list[Group]:
    return [group for group in groups if group.revision and group.revision != revision]


def removable(groups: list[Group], revision: str) -> list[Group]:
    """Old revisions go once the new one has settled. One that never worked goes now: it may hold the only GPUs."""
    old = superseded(groups, revision)
    if is_settled(groups, revision):
        return old
    return [group for group in old if not _has_worked(groups, group.revision)]


def _has_worked(groups: list[Group], revision: str) -> bool:
    workers = workers_of(groups, revision)
    return serves(groups, revision) or (bool(workers) and all(group.has_run for group in workers))
