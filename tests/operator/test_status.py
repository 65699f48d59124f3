from dataclasses import replace
from datetime import UTC, datetime

import pytest
import yaml
from lupa import LuaRuntime

from baton.config.spec import PoolSpec
from baton.utils.errors import MODEL_REFUSED
from baton_operator.autoscaler.router_reports import RouterReports
from baton_operator.rollout.replica_counts import ReplicaCounts, is_active
from baton_operator.status.diagnosis import ConditionReason, diagnose, outdated_image, slow_path
from baton_operator.status.events import events_of
from baton_operator.status.pool_status import MAX_MESSAGE, ObservedState, pool_status
from tests.operator.harness import pool
from tests.support.tools import ROOT

BODY = {"metadata": {"name": "smollm", "namespace": "team", "uid": "uid", "generation": 3}}
STATES = {
    "settled": ReplicaCounts("", "", replicas=1, ready=1, available=1, updated=1, settled=True, proven=True),
    "just ready": ReplicaCounts("", "", replicas=1, ready=1, updated=1),
    "starting": ReplicaCounts("", "", replicas=1, updated=1),
    "restarting": ReplicaCounts("", "", replicas=1, updated=1, proven=True),
    "off": ReplicaCounts("", "", settled=True),
    "asleep": ReplicaCounts("", "", settled=True, proven=True),
}
SLEEPY = {role: {"replicas": 0, "maxReplicas": 2} for role in ("prefill", "decode")}
CRASH = ConditionReason("PodFailed", "It crashed")
SLOW = ConditionReason("SlowPath", "Pod p is on a slower path")


def groups_of(router="settled", **revisions):
    groups = [replace(STATES[router], role="router")]
    for revision, states in revisions.items():
        roles = zip(("prefill", "decode"), states, strict=False)
        groups += [replace(STATES[state], role=role, revision=revision) for role, state in roles]
    return groups


def observed(groups, fault=None, body=BODY, awake=0, transfer=None, **fields):
    spec = PoolSpec.model_validate(pool(router={"replicas": 1}, **fields)["spec"])
    desired = {part: getattr(spec, part).replicas or awake for part in ("prefill", "decode", "router")}
    return ObservedState(body, spec, "new", groups, desired, fault, reports=RouterReports(transfer=transfer))


def status_of(groups, now="now", **fields):
    return pool_status(observed(groups, **fields), now)


def words_of(status):
    return [f"{each['status']} {each['reason']}" for each in status["conditions"][:2]]


UP, DOWN = ("settled", "settled"), ("starting", "starting")


@pytest.mark.parametrize(
    ("groups", "ready", "progressing"),
    [
        (groups_of(new=UP), "True Serving", "False Complete"),
        (groups_of(new=("just ready", "just ready")), "True Serving", "True WaitingForPods"),
        (groups_of(new=UP, router="starting"), "False Starting", "True WaitingForPods"),
        (groups_of(new=("starting", "settled")), "False Starting", "True WaitingForPods"),
        (groups_of(new=DOWN, old=UP), "True Serving", "True RollingOut"),
        # Workers of different revisions are never paired.
        (groups_of(new=("settled", "starting"), old=("restarting", "settled")), "False Starting", "True RollingOut"),
    ],
)
def test_conditions(groups, ready, progressing):
    assert words_of(status_of(groups, routing={"disaggregate": "always"})) == [ready, progressing]


def test_decode_serves_alone_in_a_colocated_pool_and_in_a_rollout_under_auto():
    assert words_of(status_of(groups_of(new=("off", "settled")), prefill={"replicas": 0})) == [
        "True Serving",
        "False Complete",
    ]
    assert words_of(status_of(groups_of(new=("starting", "settled"), old=("asleep", "asleep"))))[0] == "True Serving"


@pytest.mark.parametrize(
    ("revisions", "awake", "fault", "words"),
    [
        ({"new": DOWN}, 1, None, ["False Starting", "True WaitingForPods"]),
        ({"new": DOWN}, 0, None, ["False Starting", "True WaitingForPods"]),
        ({"new": ("asleep", "asleep")}, 0, None, ["True Asleep", "False Complete"]),
        ({"new": ("restarting", "restarting")}, 1, None, ["True Waking", "True WaitingForPods"]),
        ({"new": ("restarting", "restarting")}, 1, CRASH, ["False PodFailed", "False PodFailed"]),
        ({"new": DOWN, "old": ("asleep", "asleep")}, 0, CRASH, ["True Asleep", "False PodFailed"]),
        ({"new": ("asleep", "asleep")}, 0, ConditionReason("NoReports", "x"), ["False NoReports", "False NoReports"]),
    ],
    ids=str,
)
def test_a_pool_that_sleeps_is_ready_only_if_a_request_would_wake_it(revisions, awake, fault, words):
    assert words_of(status_of(groups_of(**revisions), fault=fault, awake=awake, **SLEEPY)) == words


@pytest.mark.parametrize(
    ("prefill", "awake", "fault", "ready"),
    [
        ("asleep", 0, None, "True Asleep"),
        ("restarting", 1, None, "True Waking"),
        ("restarting", 1, CRASH, "False PodFailed"),
    ],
)
def test_under_always_a_prefill_role_that_sleeps_counts_too(prefill, awake, fault, ready):
    fields = {"prefill": SLEEPY["prefill"], "routing": {"disaggregate": "always"}}
    assert words_of(status_of(groups_of(new=(prefill, "settled")), fault=fault, awake=awake, **fields))[0] == ready


def test_the_transfer_is_rewritten_only_for_news_and_a_fall_back_to_tcp_is_a_warning():
    def after(status, transfer, **revisions):
        groups = groups_of(new=UP, **revisions)
        observed_state = replace(observed(groups, body=BODY | {"status": status}, transfer=transfer), spec=rdma)
        status = pool_status(observed_state, "now")
        return status, [
            each["type"] for each in events_of(observed_state, status, "now") if each["reason"] == "TransferPath"
        ]

    rdma = PoolSpec.model_validate(pool(transfer={"transport": "rdma"})["spec"])
    first, events = after({}, ("rdma", 20e9))
    assert (first["transfer"], events) == ({"path": "rdma", "megabytesPerSecond": 20_000}, ["Normal"])
    assert after(first, ("rdma", 13e9)) == after(first, None) == (first, [])
    assert after(first, ("rdma", 9e9))[0]["transfer"]["megabytesPerSecond"] == 9000
    assert after(first, ("tcp", 20e9))[1] == ["Warning"]
    rolling, _ = after(first, None, old=UP)
    assert "transfer" in rolling and "transfer" not in after(rolling, None)[0]


@pytest.mark.parametrize(
    ("status", "health"),
    [
        (None, "Progressing"),
        (status_of(groups_of(new=UP)) | {"observedGeneration": 2}, "Progressing"),
        (status_of(groups_of(new=DOWN)), "Progressing"),
        (status_of(groups_of(new=UP)), "Healthy"),
        (status_of(groups_of(new=("asleep", "asleep")), **SLEEPY), "Healthy"),
        (status_of(groups_of(new=DOWN, old=UP), fault=CRASH), "Degraded"),
        (pool_status(replace(observed(groups_of(new=UP)), slow_path=SLOW), "now"), "Degraded"),
        (status_of(groups_of(new=("settled", "off")), decode={"replicas": 0}), "Suspended"),
    ],
)
def test_the_health_check_for_argo_cd(status, health):
    (script,) = yaml.safe_load((ROOT / "examples/argocd-health.yaml").read_text())["data"].values()
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(BODY | ({"status": status} if status else {}), recursive=True)
    verdict = lua.execute(script)
    assert verdict.status == health and verdict.message


def test_a_pod_on_a_dead_node_stops_counting_soon_after_its_grace():
    pod = {"metadata": {"deletionTimestamp": "2030-01-01T00:10:00Z"}}
    assert [is_active(pod, datetime(2030, 1, 1, 0, minute, tzinfo=UTC)) for minute in (0, 10, 11)] == [
        True,
        True,
        False,
    ]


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
    assert [each["lastTransitionTime"] for each in later["conditions"]] == ["second", "first", "first"]


def test_an_unreadable_spec_is_reported_while_the_pods_serve_on():
    status = pool_status(
        replace(observed(groups_of(new=UP), ConditionReason("InvalidSpec", "x" * 5000)), spec=None), "now"
    )
    ready, progressing, _ = status["conditions"]
    assert (ready["status"], progressing["reason"], len(progressing["message"])) == ("True", "InvalidSpec", MAX_MESSAGE)
    assert status["decode"] == {"desired": 1, "ready": 1, "updated": 1}


def test_degraded_warns_once_and_outlasts_a_gap_in_the_reports_but_not_the_workers():
    def after(status, slow=None, reported=True, states=UP):
        reports = RouterReports(model={"source": "a/b", "fingerprint": "f"} if reported else None)
        state = replace(
            observed(groups_of(new=states), body=BODY | {"status": status}), slow_path=slow, reports=reports
        )
        status = pool_status(state, "now")
        events = [(it["type"], it["message"]) for it in events_of(state, status, "now") if it["reason"] == "SlowPath"]
        return status, status["conditions"][2]["status"], events

    assert after({}, reported=False)[1:] == ("Unknown", [])
    degraded, *first = after({}, SLOW)
    assert first == ["True", [("Warning", SLOW.message)]] and words_of(degraded) == ["True Serving", "False Complete"]
    assert after(degraded, SLOW) == after(degraded, reported=False) == (degraded, "True", [])
    assert after(degraded, SLOW._replace(message="Another"))[2] == [("Warning", "Another")]
    assert after(degraded, reported=False, states=DOWN)[1:] == ("Unknown", [])
    mended, *rest = after(degraded)
    assert rest == ["False", []] and after(mended, reported=False)[0] == mended


def test_a_slow_path_names_a_worker_that_still_runs_and_counts_the_others():
    def pod(name, address, role="decode", phase="Running", **metadata):
        metadata |= {"name": name, "labels": {"serving.baton.dev/role": role}}
        return {"metadata": metadata, "status": {"phase": phase, "podIPs": [{"ip": address}]}}

    reports = RouterReports(slow_paths={"10.0.0.1": ["No graphs.", "No kernel"], "10.0.0.2": ["No RDMA"]})
    others = [
        pod("a-fast", "10.0.0.3"),
        pod("a-router", "10.0.0.1", "router"),
        pod("an-evicted", "10.0.0.1", phase="Failed"),
        pod("a-leaving", "10.0.0.2", deletionTimestamp="2030-01-01T00:00:00Z"),
    ]
    assert slow_path(others, reports) is None
    slow = [pod("c", "10.0.0.2", "prefill"), pod("b", "10.0.0.1")]
    assert slow_path(others + slow, reports).message == "Pod b and 1 more are on a slower path. No graphs. No kernel"


def pod_with(revision="new", **status):
    return {"metadata": {"name": "p", "labels": {"serving.baton.dev/revision": revision}}, "status": status}


def waiting(reason):
    return [{"state": {"waiting": {"reason": reason, "message": "detail"}}}]


def exited(words):
    return pod_with(containerStatuses=[{"state": {"terminated": {"exitCode": 1, "message": f"Loading\n{words}\n"}}}])


ADVICE = "Raise its memory limit, or lower engine.kvCacheTokens"
REFUSAL = f"baton: {MODEL_REFUSED}: org/model is gated"
TOO_LARGE = f"baton: {MODEL_REFUSED}: The model does not fit"
KILLED = {"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "Loading weights"}}
UNSCHEDULABLE = {"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient nvidia.com/gpu"}


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (
            pod_with(conditions=[UNSCHEDULABLE]),
            ("NoRoom", "Pod p cannot be scheduled: Insufficient nvidia.com/gpu", "Unschedulable"),
        ),
        (
            pod_with(containerStatuses=waiting("ImagePullBackOff")),
            ConditionReason("ImagePullFailed", "Pod p cannot start: detail"),
        ),
        (
            pod_with(containerStatuses=waiting("CreateContainerConfigError")),
            ConditionReason("PodFailed", "Pod p cannot start: detail"),
        ),
        (
            pod_with(containerStatuses=[{"state": KILLED}]),
            ("PodFailed", f"Pod p ran out of memory (OOMKilled). {ADVICE}", "OutOfMemory"),
        ),
        (
            pod_with(containerStatuses=[{"state": {"terminated": {"exitCode": 137, "reason": "Error"}}}]),
            ("PodFailed", f"Pod p was killed, most likely as it ran out of memory. {ADVICE}", "OutOfMemory"),
        ),
        (exited("| No such option: --worker-protocol |\n+---+"), outdated_image("of pod p")),
        (exited(REFUSAL), ("PodFailed", f"Pod p exited with status 1: {REFUSAL}", "ModelRefused")),
        (exited(TOO_LARGE), ("PodFailed", f"Pod p exited with status 1: {TOO_LARGE}", "OutOfMemory")),
        (pod_with(containerStatuses=[{"ready": True, "lastState": KILLED}]), None),
        (pod_with(containerStatuses=waiting("ContainerCreating")), None),
        (pod_with(initContainerStatuses=[{"state": {"terminated": {"exitCode": 0}}}]), None),
        (pod_with(phase="Failed", containerStatuses=[{"state": KILLED}]), None),
        (pod_with("old", conditions=[UNSCHEDULABLE]), None),
    ],
)
def test_why_a_pod_is_not_ready(pod, expected):
    assert diagnose([], [pod], "new", RouterReports()) == expected
