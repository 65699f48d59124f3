import pytest

from baton.core.spec import PoolSpec
from baton_operator.rollout import Group, removable
from baton_operator.status import MAX_MESSAGE, Reason, diagnose, pool_status
from tests.operator.harness import pool

BODY = {"metadata": {"name": "smollm", "namespace": "team", "uid": "uid", "generation": 3}}
STATES = {  # desired, ready, updated, settled, has run
    "settled": (1, 1, 1, True, True),
    "just ready": (1, 1, 1, False, False),
    "starting": (1, 0, 1, False, False),
    "restarting": (1, 0, 1, False, True),
    "off": (0, 0, 0, True, True),
}


def groups_of(router="settled", **revisions):
    groups = [Group("router", "router", "", *STATES[router])]
    for revision, states in revisions.items():
        roles = zip(("prefill", "decode"), states, strict=False)
        groups += [Group(f"{role}-{revision}", role, revision, *STATES[state]) for role, state in roles]
    return groups


def status_of(groups, fault=None, body=BODY, now="now", **spec):
    return pool_status(body, PoolSpec.model_validate(pool(**spec)["spec"]), "new", groups, fault, now)


UP, DOWN = ("settled", "settled"), ("starting", "starting")


@pytest.mark.parametrize(
    ("revisions", "gone"),
    [
        ({"old": UP, "new": UP}, {"old"}),
        ({"old": UP, "new": ("off", "settled")}, {"old"}),
        ({"old": UP, "new": ("settled", "just ready")}, set()),
        ({"old": UP, "new": ("settled",)}, set()),
        ({"old": UP}, set()),
        ({"old": ("settled", "restarting"), "new": DOWN}, set()),
        ({"old": ("just ready", "just ready"), "new": DOWN}, set()),
        ({"old": DOWN, "new": DOWN}, {"old"}),
        ({"old": UP, "broken": ("settled", "starting"), "new": DOWN}, {"broken"}),
    ],
    ids=str,
)
def test_which_revisions_go(revisions, gone):
    assert {group.revision for group in removable(groups_of(**revisions), "new")} == gone


@pytest.mark.parametrize(
    ("groups", "ready", "progressing"),
    [
        (groups_of(new=UP), "True Serving", "False Complete"),
        (groups_of(new=("off", "settled")), "True Serving", "False Complete"),
        (groups_of(new=("just ready", "just ready")), "True Serving", "True WaitingForPods"),
        (groups_of(new=UP, router="starting"), "False Starting", "True WaitingForPods"),
        (groups_of(new=("starting", "settled")), "False Starting", "True WaitingForPods"),
        (groups_of(new=DOWN, old=UP), "True Serving", "True RollingOut"),
        # Workers of different revisions are never paired.
        (groups_of(new=("settled", "starting"), old=("restarting", "settled")), "False Starting", "True RollingOut"),
    ],
)
def test_conditions(groups, ready, progressing):
    assert [f"{each['status']} {each['reason']}" for each in status_of(groups)["conditions"]] == [ready, progressing]


def test_a_pool_with_no_decode_worker_says_so():
    ready = status_of(groups_of(new=("settled", "off")), decode={"replicas": 0})["conditions"][0]
    assert (ready["status"], ready["reason"], ready["message"]) == (
        "False",
        "ScaledToZero",
        "spec.decode.replicas is 0",
    )


def test_a_transition_time_moves_only_with_its_condition():
    body = BODY | {"status": status_of(groups_of(new=DOWN), now="first")}
    later = status_of(groups_of(new=DOWN, old=UP), body=body, now="second")
    assert [each["lastTransitionTime"] for each in later["conditions"]] == ["second", "first"]


def test_an_unreadable_spec_is_reported_while_the_pods_serve_on():
    status = pool_status(BODY, None, "new", groups_of(new=UP), Reason("InvalidSpec", "x" * 5000), "now")
    ready, progressing = status["conditions"]
    assert (ready["status"], progressing["reason"], len(progressing["message"])) == ("True", "InvalidSpec", MAX_MESSAGE)
    assert status["decode"] == {"desired": 1, "ready": 1, "updated": 1}


def pod_with(revision="new", **status):
    return {"metadata": {"name": "p", "labels": {"serving.baton.dev/revision": revision}}, "status": status}


def waiting(reason):
    return [{"state": {"waiting": {"reason": reason, "message": "detail"}}}]


KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "Loading weights"}}
UNSCHEDULABLE = {"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"}


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (pod_with(conditions=[UNSCHEDULABLE]), ("NoRoom", "Pod p cannot be scheduled: Insufficient nvidia.com/gpu")),
        (pod_with(containerStatuses=waiting("ImagePullBackOff")), ("ImagePullFailed", "Pod p cannot start: detail")),
        (
            pod_with(containerStatuses=waiting("CreateContainerConfigError")),
            ("PodFailed", "Pod p cannot start: detail"),
        ),
        (pod_with(containerStatuses=[{"state": KILLED}]), ("PodFailed", "Pod p exited with status 137: OOMKilled")),
        (pod_with(containerStatuses=[{"ready": True, "lastState": KILLED}]), None),
        (pod_with(containerStatuses=waiting("ContainerCreating")), None),
        (pod_with(initContainerStatuses=[{"state": {"terminated": {"exitCode": 0}}}]), None),
        (pod_with(phase="Failed", containerStatuses=[{"state": KILLED}]), None),
        (pod_with("old", conditions=[UNSCHEDULABLE]), None),
    ],
)
def test_why_a_pod_is_not_ready(pod, expected):
    assert diagnose([], [pod], "new") == expected
