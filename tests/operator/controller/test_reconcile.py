"""The operator against a real API server, under the chart's RBAC, driven by watches alone."""

import base64
import json

import pytest
import requests

from baton.config.manifest import read_pool
from tests.operator.harness import POOL_EXAMPLES, main_container, pool, pool_in, variables
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("operator")


def token_of(namespace):
    return base64.b64decode(namespace.get("secrets/smollm-token")["data"]["token"])


def stamps(namespace):
    templates = [each["spec"]["template"] for each in namespace.all("deployments").values()]
    return {each["metadata"]["annotations"]["serving.baton.dev/token-digest"] for each in templates}


def test_a_pool_gets_its_objects_and_becomes_ready(namespace, operator):
    status = namespace.create(decode={"replicas": 2})
    revision, created = status["revision"], namespace.get("inferencepools/smollm")
    owned = [namespace.all(plural) for plural in ("deployments", "services", "secrets", "networkpolicies")]
    assert [set(objects) for objects in owned] == [
        {f"smollm-prefill-{revision}", f"smollm-decode-{revision}", "smollm-router"},
        {"smollm-prefill", "smollm-decode", "smollm-prefill-v3", "smollm-decode-v3", "smollm-router"},
        {"smollm-token", "smollm-admin-key"},
        {"smollm-workers"},
    ]
    for each in (each for objects in owned for each in objects.values()):
        assert [owner["uid"] for owner in each["metadata"]["ownerReferences"]] == [created["metadata"]["uid"]]
    assert main_container(owned[0]["smollm-router"])["image"] == "localhost/baton:dev"
    assert main_container(owned[0][f"smollm-decode-{revision}"])["image"] == "localhost/baton:cpu"
    assert len(token_of(namespace)) >= 32
    assert status["url"] == f"http://smollm-router.{namespace.name}.svc:8000"
    assert namespace.expect("Ready", "False", "Starting") == "Ready pods: prefill 0/1, decode 0/2, router 0/2"

    namespace.start_pods()
    namespace.expect("Progressing", "False", "Complete")
    assert namespace.status()["decode"] == {"desired": 2, "ready": 2, "updated": 2}
    header, row = (line.split()[:-1] for line in namespace.kubectl("get", "bpool").splitlines())
    assert header == ["NAME", "MODEL", "READY", "REASON", "PROGRESS", "DEGRADED", "PREFILL", "DECODE"]
    assert row == ["smollm", "org/model", "True", "Serving", "Complete", "Unknown", "1", "2"]

    after = namespace.get("inferencepools/smollm")
    assert after["spec"] == pool(decode={"replicas": 2})["spec"]
    assert not after["metadata"].keys() & {"finalizers", "annotations", "labels"}
    assert 'baton_operator_reconciles_total{result="done"}' in requests.get(f"{operator.url}/metrics").text
    assert "forbidden" not in operator.log.read_text().lower()


def test_an_admin_key_is_generated_and_announced_and_the_users_edits_stay(namespace):
    def key():
        return base64.b64decode(namespace.get("secrets/smollm-admin-key")["data"]["ADMIN_KEY"])

    assert namespace.create()["adminKeySecretName"] == "smollm-admin-key"
    eventually(lambda: "AdminKey" in namespace.events())
    assert len(minted := key()) >= 32 and minted != token_of(namespace)
    pods = namespace.get("deployments/smollm-router")["spec"]["template"]

    # A replacement drops the owner and the labels too.
    theirs = {"metadata": {"name": "smollm-admin-key"}, "stringData": {"ADMIN_KEY": "mine"}}
    namespace.call("PUT", "secrets/smollm-admin-key", json=theirs)
    namespace.edit(decode={"replicas": 2})
    namespace.expect("Ready", "False", "Starting")
    assert key() == b"mine" and namespace.get("deployments/smollm-router")["spec"]["template"] == pods

    namespace.call("DELETE", "secrets/smollm-admin-key")
    assert namespace.edit(router={"adminKeySecretName": "root"})["adminKeySecretName"] == "root"
    assert set(namespace.all("secrets")) == {"smollm-token"}
    namespace.edit(router=None)
    assert key() not in (minted, b"mine")


def test_a_change_of_replicas_starts_no_revision_and_keeps_the_token(namespace):
    revision, token = namespace.serving_pool(), token_of(namespace)
    assert namespace.edit(decode={"replicas": 3}, prefill={"replicas": 0})["revision"] == revision
    deployments = namespace.all("deployments")
    assert deployments[f"smollm-decode-{revision}"]["spec"]["replicas"] == 3
    assert deployments[f"smollm-prefill-{revision}"]["spec"]["replicas"] == 0
    assert "BATON_PREFILL" not in variables(deployments["smollm-router"])
    assert token_of(namespace) == token


@pytest.mark.parametrize(
    "path", ["deployments/smollm-router", "services/smollm-decode", "networkpolicies/smollm-workers"]
)
def test_a_deleted_object_is_restored(namespace, path):
    namespace.create()
    before = namespace.get(path)
    namespace.call("DELETE", path)
    after = eventually(lambda: namespace.get(path))
    assert after["metadata"]["uid"] != before["metadata"]["uid"]
    assert after["spec"] == before["spec"]


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("deployments/smollm-router", ["scale", "--replicas=5"]),
        ("deployments/smollm-router", ["set", "image", "main=other"]),
        ("deployments/smollm-router", ["set", "env", "BATON_POOL_TOKEN=plain", "ADDED=1"]),
        ("deployments/smollm-router", ["patch", "-p", '{"spec":{"template":{"spec":{"nodeSelector":{"a":"b"}}}}}']),
        ("deployments/smollm-router", ["label", "serving.baton.dev/pool-"]),
        ("services/smollm-router", ["patch", "--type=merge", "-p", '{"spec":{"ports":[{"name":"http","port":80}]}}']),
        ("services/smollm-router", ["patch", "-p", '{"spec":{"type":"NodePort"}}']),
        ("services/smollm-decode", ["set", "selector", "app=other"]),
        ("networkpolicies/smollm-workers", ["patch", "--type=merge", "-p", '{"spec":{"ingress":[{}]}}']),
    ],
    ids=["scale", "image", "env", "added field", "label", "port", "type", "selector", "policy"],
)
@pytest.mark.slow
def test_an_edit_is_undone(namespace, path, command):
    def state():
        found = namespace.get(path)
        return found["metadata"]["resourceVersion"], (found["metadata"]["labels"], found["spec"])

    namespace.create()
    version, before = state()
    verbs = 2 if command[0] == "set" else 1
    namespace.kubectl(*command[:verbs], path, *command[verbs:])
    assert state()[0] != version
    eventually(lambda: state()[1] == before)


def test_asking_for_keys_stops_open_routers_without_waiting_for_new_ones(namespace):
    def may_be_unavailable():
        return namespace.get("deployments/smollm-router")["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"]

    revision = namespace.serving_pool()
    namespace.add_pod(f"smollm-decode-{revision}", {"phase": "Running"})
    open_router = namespace.add_pod("smollm-router", {"phase": "Running"})
    assert namespace.edit(router={"replicas": 3}) and may_be_unavailable() == "25%"
    assert namespace.edit(router={"apiKeySecretName": "keys"})["revision"] == revision
    assert may_be_unavailable() == "100%"

    namespace.add_pod("smollm-router", {"phase": "Running"})
    namespace.call("DELETE", f"pods/{open_router}")
    eventually(lambda: may_be_unavailable() == "25%")


def test_a_rollout_restart_is_not_undone(namespace):
    namespace.create()
    namespace.kubectl("rollout", "restart", "deployment/smollm-router")
    namespace.kubectl("scale", "deployment/smollm-router", "--replicas=5")
    eventually(lambda: namespace.get("deployments/smollm-router")["spec"]["replicas"] == 2)
    annotations = namespace.get("deployments/smollm-router")["spec"]["template"]["metadata"]["annotations"]
    assert "kubectl.kubernetes.io/restartedAt" in annotations


def test_every_pod_follows_a_new_token_even_in_the_middle_of_a_rollout(namespace):
    namespace.serving_pool()
    namespace.edit(model={"source": "org/other"})
    seen = stamps(namespace)

    def all_pods_are_new():
        return len(now := stamps(namespace)) == 1 and not now & seen and now

    namespace.patch("secrets/smollm-token", {"stringData": {"token": "chosen by the user"}})
    seen |= eventually(all_pods_are_new)
    assert token_of(namespace) == b"chosen by the user"

    namespace.call("DELETE", "secrets/smollm-token")
    eventually(all_pods_are_new)
    assert len(token_of(namespace)) >= 32
    assert len(namespace.revisions()) == 4


def test_old_workers_go_only_when_both_new_roles_are_ready(namespace):
    old = namespace.serving_pool()
    namespace.kubectl("replace", "-f", "-", stdin=json.dumps(pool(model={"source": "org/other"})))
    new = namespace.status()["revision"]
    assert namespace.get(f"deployments/smollm-prefill-{new}")["spec"]["replicas"] == 0
    namespace.start_pods(f"smollm-decode-{new}")
    eventually(lambda: namespace.status()["decode"] == {"desired": 1, "ready": 2, "updated": 1})
    namespace.expect("Progressing", "True", "RollingOut")
    namespace.expect("Ready", "True", "Serving")
    assert [each["spec"]["replicas"] for each in namespace.all("deployments").values()] == [1, 1, 1, 1, 2]
    assert namespace.revisions() == sorted([old, new] * 2)

    namespace.start_pods(f"smollm-prefill-{new}")
    namespace.expect("Progressing", "False", "Complete")
    assert namespace.revisions() == [new, new]


def test_edits_and_a_revert_in_the_middle_of_a_rollout_leave_no_orphan(namespace):
    first = namespace.serving_pool()
    serving = namespace.get(f"deployments/smollm-decode-{first}")["metadata"]["uid"]
    namespace.edit(model={"source": "org/second"})
    third = namespace.edit(model={"source": "org/third"})["revision"]
    assert namespace.revisions() == sorted([first, third] * 2)

    namespace.edit(model={"source": "org/model"})
    assert namespace.revisions() == [first, first]
    assert namespace.get(f"deployments/smollm-decode-{first}")["metadata"]["uid"] == serving


def test_a_roll_to_a_missing_model_keeps_serving_and_says_why(namespace):
    old = namespace.serving_pool()
    new = namespace.edit(model={"source": "org/missing"})["revision"]
    container = {
        "name": "main",
        "state": {"waiting": {"reason": "CrashLoopBackOff"}},
        "lastState": {"terminated": {"exitCode": 1, "message": "Loading\norg/missing is not on the hub\n"}},
    }
    pod = namespace.add_pod(f"smollm-decode-{new}", {"containerStatuses": [container]})
    message = namespace.expect("Progressing", "False", "PodFailed")
    assert message == f"Pod {pod} exited with status 1: org/missing is not on the hub"
    namespace.expect("Ready", "True", "Serving")
    assert namespace.revisions() == sorted([old, new] * 2)


@pytest.mark.parametrize(
    ("command", "path", "title"),
    [
        (["service", "clusterip", "smollm-router", "--tcp=80"], "services/smollm-router", "Service smollm-router"),
        (["deployment", "smollm-router", "--image=theirs"], "deployments/smollm-router", "Deployment smollm-router"),
        (["secret", "generic", "smollm-token", "--from-literal=a=b"], "secrets/smollm-token", "Secret smollm-token"),
    ],
)
def test_a_foreign_object_is_not_taken_over(namespace, command, path, title):
    namespace.kubectl("create", *command)
    theirs = namespace.get(path)
    namespace.create()
    assert namespace.expect("Ready", "False", "Conflict").endswith(title)
    assert namespace.get(path) == theirs


@pytest.mark.parametrize(
    ("decode", "named"),
    [
        ({"template": {"spec": {"nodeSelecter": {"a": "b"}}}}, "nodeSelecter"),
        ({"template": {"spec": {"containers": "main"}}}, "containers"),
        ({"resources": {"limits": {"memory": "lots"}}}, "quantities"),
    ],
)
def test_a_bad_pool_says_why_and_harms_no_other(namespace, decode, named):
    namespace.create("bad", decode=decode)
    assert named in namespace.expect("Ready", "False", "Rejected", "bad")
    namespace.serving_pool()

    revision = namespace.edit("bad", decode=None)["revision"]
    namespace.expect("Ready", "False", "Starting", "bad")
    assert {name for name in namespace.all("deployments") if name.startswith("bad-")} == {
        f"bad-prefill-{revision}",
        f"bad-decode-{revision}",
        "bad-router",
    }


def test_a_budget_of_the_users_own_stands_in_for_ours(namespace):
    namespace.kubectl("create", "pdb", "smollm-decode", "--selector=serving.baton.dev/role=decode", "--min-available=1")
    theirs = namespace.get("poddisruptionbudgets/smollm-decode")
    namespace.serving_pool()
    budgets = namespace.all("poddisruptionbudgets")
    assert budgets.pop("smollm-decode")["spec"] == theirs["spec"] and set(budgets) == {
        "smollm-prefill",
        "smollm-router",
    }


@pytest.mark.parametrize(
    ("selector", "left"),
    [
        ("serving.baton.dev/role=router", {"prefill", "decode"}),
        ("serving.baton.dev/role notin (router),serving.baton.dev/pool", {"router"}),
        ("serving.baton.dev/role in (decode),!serving.baton.dev/revision", {"prefill", "decode", "router"}),
    ],
)
def test_no_pod_is_left_under_two_budgets(namespace, selector, left):
    namespace.create()
    namespace.kubectl("create", "pdb", "mine", f"--selector={selector}", "--min-available=1")
    namespace.edit(router={"replicas": 2})
    assert set(namespace.all("poddisruptionbudgets")) == {"mine", *(f"smollm-{role}" for role in left)}


@pytest.mark.parametrize("example", POOL_EXAMPLES, ids=lambda path: path.name)
def test_an_examples_pods_are_admitted_where_the_restricted_standard_is_enforced(namespace, example):
    document = pool_in(example)
    namespace.kubectl("apply", "--validate=strict", "-f", "-", stdin=json.dumps(document))
    namespace.expect("Ready", "False", "Starting", document["metadata"]["name"])
    assert (
        len([namespace.add_pod(name, {"phase": "Running"}) for name in namespace.all("deployments")])
        == 3 + read_pool(example).spec.needs_own_redis
    )


def test_the_longest_name_works(namespace):
    name = "a" * 44
    namespace.create(name)
    namespace.expect("Ready", "False", "Starting", name)
    assert max(map(len, namespace.all("deployments"))) == 63
