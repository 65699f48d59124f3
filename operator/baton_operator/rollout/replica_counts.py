"""Reduces a pool's Deployments and pods to plain counts."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from baton_operator.resources.objects import PROVEN_LABEL, REVISION_LABEL, ROLE_LABEL, Object, is_finished, is_outdated

_TERMINATION_SLACK = timedelta(seconds=30)


@dataclass(frozen=True)
class ReplicaCounts:
    """The pod counts of one group, which is the Deployment of one role at one revision."""

    role: str
    revision: str  # empty for routers
    replicas: int = 0
    pods: int = 0  # the pods that hold resources, including draining ones
    ready: int = 0
    available: int = 0  # ready for long enough that every router knows
    updated: int = 0  # made from the Deployment's present template
    settled: bool = False  # every pod is updated and available, and there is no other
    proven: bool = False  # a pod was available once, whatever has happened since
    outdated: bool = False  # of a release with another worker protocol

    @classmethod
    def of(cls, deployment: Object, pods: list[Object]) -> "ReplicaCounts":
        metadata, status = deployment["metadata"], deployment.get("status", {})
        replicas = deployment["spec"]["replicas"]
        selector = deployment["spec"]["selector"]["matchLabels"]  # unlike a label, it cannot be edited
        seen = status.get("observedGeneration") == metadata["generation"]
        counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "availableReplicas")}
        # A status lags behind a scale-down.
        ready, available = (min(replicas, status.get(count, 0)) for count in ("readyReplicas", "availableReplicas"))
        return cls(
            role=selector.get(ROLE_LABEL, ""),
            revision=selector.get(REVISION_LABEL, ""),
            replicas=replicas,
            pods=sum(selector.items() <= pod["metadata"]["labels"].items() for pod in pods),
            ready=ready,
            available=available,
            updated=status.get("updatedReplicas", 0),
            settled=seen and counts == {replicas},
            proven=available > 0 or PROVEN_LABEL in metadata.get("labels", {}),
            outdated=is_outdated(deployment["spec"]["template"]),
        )

    @property
    def occupied(self) -> int:
        """How many pods it has, or is about to have."""
        return max(self.replicas, self.pods)


def find(groups: list[ReplicaCounts], revision: str, role: str) -> ReplicaCounts:
    """The counts of this revision and role, which are all zero if it has no Deployment."""
    return next((it for it in groups if (it.revision, it.role) == (revision, role)), ReplicaCounts(role, revision))


def older_revisions(groups: list[ReplicaCounts], revision: str) -> set[str]:
    return {group.revision for group in groups} - {"", revision}


def is_active(pod: Object, now: datetime) -> bool:
    """Whether the pod holds resources. One on a dead node stays Terminating for ever, and must block no rollout."""
    deadline = pod["metadata"].get("deletionTimestamp")
    overdue = deadline is not None and datetime.fromisoformat(deadline) + _TERMINATION_SLACK < now
    return not overdue and not is_finished(pod)
