"""Explains why a pool's pods are not ready or are slow, from their statuses, termination messages and reports."""

import signal
from collections.abc import Iterator
from typing import NamedTuple

from baton.config.spec import ROLES
from baton.utils.errors import MODEL_REFUSED, OUT_OF_MEMORY
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.resources.objects import REVISION_LABEL, Object, condition, is_finished, is_terminating, role_of
from baton_operator.resources.pods import PROTOCOL_FLAG

_STARTING_NORMALLY = {"ContainerCreating", "PodInitializing"}
_KILLED = 128 + signal.SIGKILL
_OOM_PHRASES = (OUT_OF_MEMORY, "out of memory", "does not fit")


class ConditionReason(NamedTuple):
    name: str  # a condition's `reason`. Programs match on it, so a case never moves to another name.
    message: str
    event_reason: str = ""  # a more specific reason for the event


def diagnose(
    deployments: list[Object], pods: list[Object], revision: str, reports: RouterReports
) -> ConditionReason | None:
    """Why the routers or this revision's workers will not become ready by waiting."""
    faults = [
        ConditionReason("NoRoom", failure["message"], "QuotaExceeded")
        if "exceeded quota" in failure["message"]
        else ConditionReason("Rejected", failure["message"])
        for deployment in _current(deployments, revision)
        if (failure := condition(deployment, "ReplicaFailure")).get("status") == "True"
    ]
    for pod in _current(pods, revision):
        faults += pod_faults(pod)
        if obstacle := next(filter(None, map(reports.obstacles.get, _addresses(pod))), None):
            faults.append(
                ConditionReason("NoRdma", f"Pod {pod['metadata']['name']} waits, since transport is rdma. {obstacle}")
            )
    if reports.refused_adapter:
        faults.append(ConditionReason("AdapterRefused", reports.refused_adapter))
    return faults[0] if faults else None


def outdated_image(image: str) -> ConditionReason:
    return ConditionReason(
        "OutdatedImage",
        f"The image {image} is of another release than the operator. Set spec.image, or the chart's workerImage, to "
        "this release's. Until then the old workers keep serving, and only edits to their number take effect",
    )


def downloading(pods: list[Object], revision: str, reports: RouterReports) -> ConditionReason | None:
    names = [pod["metadata"]["name"] for pod in _current(pods, revision) if _addresses(pod) & reports.downloading]
    return ConditionReason("Downloading", f"Pod {names[0]} is downloading the model") if names else None


def slow_path(pods: list[Object], reports: RouterReports) -> ConditionReason | None:
    """The workers of every revision count, since older ones still serve. One of them is named."""
    slow = [
        (pod["metadata"]["name"], reports.slow_paths[address])
        for pod in pods
        if role_of(pod) in ROLES and not is_terminating(pod) and not is_finished(pod)
        for address in _addresses(pod) & reports.slow_paths.keys()
    ]
    if not slow:
        return None
    name, details = min(slow)
    subject = f"Pod {name} is" if len(slow) == 1 else f"Pod {name} and {len(slow) - 1} more are"
    return ConditionReason("SlowPath", f"{subject} on a slower path. {'. '.join(it.rstrip('.') for it in details)}")


def _current(objects: list[Object], revision: str) -> Iterator[Object]:
    for found in objects:
        if not is_terminating(found) and found["metadata"].get("labels", {}).get(REVISION_LABEL, revision) == revision:
            yield found


def _addresses(pod: Object) -> set[str]:
    return {each["ip"] for each in pod.get("status", {}).get("podIPs", [])}


def pod_faults(pod: Object) -> Iterator[ConditionReason]:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if is_finished(pod):  # evicted, and already replaced
        return
    if (scheduled := condition(pod, "PodScheduled")).get("reason") == "Unschedulable":
        is_router = role_of(pod) == "router"
        risk = "The pool is short of a router, so a drain of another's node will wait. " if is_router else ""
        yield ConditionReason(
            "NoRoom", f"{risk}Pod {name} cannot be scheduled: {scheduled.get('message', '')}", "Unschedulable"
        )
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if container.get("ready"):
            continue
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        # The last exit stays the reason through each restart, so that the status does not flap.
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
        if ended and PROTOCOL_FLAG in ended.get("message", ""):
            yield outdated_image(container.get("image", f"of pod {name}"))
        elif ended and ended["exitCode"] != 0:
            yield _exit_fault(name, ended)
        elif (why := waiting.get("reason")) and why not in _STARTING_NORMALLY:
            reason = "ImagePullFailed" if "Image" in why else "PodFailed"
            yield ConditionReason(reason, f"Pod {name} cannot start: {waiting.get('message', why)}")


def _exit_fault(name: str, ended: Object) -> ConditionReason:
    advice = "Raise its memory limit, or lower engine.kvCacheTokens"
    if ended.get("reason") == "OOMKilled":
        return ConditionReason("PodFailed", f"Pod {name} ran out of memory (OOMKilled). {advice}", "OutOfMemory")
    if ended["exitCode"] == _KILLED:  # a runtime may miss the kernel's notice
        message = f"Pod {name} was killed, most likely as it ran out of memory. {advice}"
        return ConditionReason("PodFailed", message, "OutOfMemory")
    lines = ended.get("message", "").strip().splitlines()
    last_line = lines[-1] if lines else ended.get("reason", "Error")
    short_of_memory = any(each in last_line for each in _OOM_PHRASES)
    event_reason = "OutOfMemory" if short_of_memory else "ModelRefused" if MODEL_REFUSED in last_line else ""
    return ConditionReason("PodFailed", f"Pod {name} exited with status {ended['exitCode']}: {last_line}", event_reason)
