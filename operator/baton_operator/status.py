"""From what was seen of a pool to its status."""

from collections.abc import Iterator
from typing import NamedTuple

from baton.core.spec import ROLES, PoolSpec
from baton_operator.objects import REVISION_LABEL, Object, condition, is_going
from baton_operator.render import Pool
from baton_operator.rollout import Group, is_settled, serves, superseded

MAX_MESSAGE = 1000
_STARTING_NORMALLY = {"ContainerCreating", "PodInitializing"}


class Reason(NamedTuple):
    word: str
    message: str


def diagnose(deployments: list[Object], pods: list[Object], revision: str) -> Reason | None:
    """Why the routers or this revision's workers will not become ready by waiting, if Kubernetes knows."""
    faults = [
        Reason("NoRoom" if "exceeded quota" in failure["message"] else "Rejected", failure["message"])
        for deployment in _current(deployments, revision)
        if (failure := condition(deployment, "ReplicaFailure")).get("status") == "True"
    ]
    faults += [fault for pod in _current(pods, revision) for fault in _pod_faults(pod)]
    return faults[0] if faults else None


def pool_status(
    body: Object, spec: PoolSpec | None, revision: str, groups: list[Group], fault: Reason | None, now: str
) -> Object:
    """`spec` is None when it could not be read, and `fault` then says why."""
    status: Object = {"observedGeneration": body["metadata"]["generation"], "url": Pool.of(body).url}
    if revision:
        status["revision"] = revision
    for role in (*ROLES, "router"):
        own = [group for group in groups if group.role == role]
        current = [group for group in own if group.revision in ("", revision)]
        status[role] = {
            "desired": getattr(spec, role).replicas if spec else sum(group.desired for group in current),
            "ready": sum(group.ready for group in own),
            "updated": sum(group.updated for group in current),
        }
    status["conditions"] = [
        _condition(body, "Ready", *_readiness(status, groups, fault), now),
        _condition(body, "Progressing", *_progress(status, revision, groups, fault), now),
    ]
    return status


def _readiness(status: Object, groups: list[Group], fault: Reason | None) -> tuple[bool, Reason]:
    """Ready means that a request to the pool's URL is answered, by whichever revision."""
    if fault and fault.word == "Conflict":
        return False, fault
    if status["router"]["ready"] and any(serves(groups, group.revision) for group in groups):
        return True, Reason("Serving", _counts(status))
    if fault:
        return False, fault
    if idle := [role for role in ("decode", "router") if status[role]["desired"] == 0]:
        return False, Reason("ScaledToZero", f"spec.{idle[0]}.replicas is 0")
    return False, Reason("Starting", _counts(status))


def _progress(status: Object, revision: str, groups: list[Group], fault: Reason | None) -> tuple[bool, Reason]:
    if fault:
        return False, fault
    if superseded(groups, revision):
        return True, Reason("RollingOut", f"Older workers stay until revision {revision} is ready")
    if is_settled(groups, revision) and any(group.settled for group in groups if group.role == "router"):
        return False, Reason("Complete", f"Revision {revision} runs as specified")
    return True, Reason("WaitingForPods", _counts(status))


def _counts(status: Object) -> str:
    roles = (*ROLES, "router")
    return "Ready pods: " + ", ".join(f"{role} {status[role]['ready']}/{status[role]['desired']}" for role in roles)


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


def _current(objects: list[Object], revision: str) -> Iterator[Object]:
    for found in objects:
        if not is_going(found) and found["metadata"].get("labels", {}).get(REVISION_LABEL, revision) == revision:
            yield found


def _pod_faults(pod: Object) -> Iterator[Reason]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if status.get("phase") in ("Failed", "Succeeded"):  # evicted, and already replaced
        return
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        yield Reason("NoRoom", f"Pod {name} cannot be scheduled: {scheduled.get('message', '')}")
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if container.get("ready"):
            continue
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        # The last exit stays the reason through each restart, so that the status does not flap.
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and ended["exitCode"] != 0:
            yield Reason("PodFailed", f"Pod {name} exited with status {ended['exitCode']}: {_last_words(ended)}")
        elif (why := waiting.get("reason")) and why not in _STARTING_NORMALLY:
            word = "ImagePullFailed" if "Image" in why else "PodFailed"
            yield Reason(word, f"Pod {name} cannot start: {waiting.get('message', why)}")


def _last_words(ended: Object) -> str:
    lines = ended.get("message", "").strip().splitlines()
    return str(lines[-1] if lines and ended.get("reason") != "OOMKilled" else ended.get("reason", "Error"))
