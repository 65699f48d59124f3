"""Rollouts and deletions, with Kubernetes' own controllers making and removing the pods."""

import json
import time

import pytest

from baton_operator.resources.objects import digest
from benchmarks.harness.control_plane import CHART, WRITES
from tests.operator.harness import operator_of, pool, process_of, release_of, variables
from tests.operator.kubelet import Kubelet, controllers_of, is_serving, label
from tests.support.apiserver import api_server
from tests.support.tools import ROOT
from tests.support.waiting import eventually

SIZES = {"prefill": {"replicas": 2}, "decode": {"replicas": 3}}
OTHER = {"source": "org/other"}
STILL_SECONDS = 1  # in which a wrong move would have been made


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("controllers")) as server:
        server.tools.helm("install", "first", CHART, "--set", "watchNamespace=default")
        server.tools.kubectl("wait", "crd/inferencepools.serving.baton.dev", "--for", "condition=Established")
        server.tools.kubectl("delete", "deployment/first-operator")
        with controllers_of(server):
            yield server


@pytest.fixture
def kubelet(namespace):
    with Kubelet(namespace) as kubelet:
        yield kubelet


def running_pool(namespace, kubelet, **spec):
    revision = namespace.create(**spec)["revision"]
    namespace.expect("Progressing", "False", "Complete")
    kubelet.history.clear()
    return revision


def replicas(namespace, revision):
    return [namespace.get(f"deployments/smollm-{role}-{revision}")["spec"]["replicas"] for role in SIZES]


def serving(namespace, role):
    return {name for name, pod in namespace.all("pods").items() if is_serving(pod) and label(pod, "role") == role}


def assert_held(kubelet, most, least):
    for role, count in (("prefill", 2), ("decode", 3)):
        assert max(existing[role] for existing, _ in kubelet.history) == count + most
        assert min(ready[role] for _, ready in kubelet.history) == count + least


def limit_workers(namespace, count):
    namespace.kubectl("create", "quota", "room", f"--hard=pods={count + 2}")  # with the routers
    eventually(lambda: namespace.get("resourcequotas/room")["status"]["used"]["pods"] == str(count + 2))


def routers(namespace, protocol):
    pods = namespace.all("pods").values()
    return [pod for pod in pods if (label(pod, "role"), label(pod, "protocol")) == ("router", protocol)]


def previous_pool(namespace, kubelet, **spec):
    """The file holds what the previous release's operator applied for this pool. Return that revision."""
    # The operator leaves a pool alone while it finds this Service under a name that it needs.
    namespace.call("POST", "services", json={"metadata": {"name": "smollm-decode-v3"}, "spec": {"clusterIP": "None"}})
    uid = namespace.call("POST", "inferencepools", json=pool(**SIZES | spec))["metadata"]["uid"]
    text = (ROOT / "tests/operator/controller/previous_release.json").read_text().replace("NAMESPACE", namespace.name)
    text = text.replace("POOL-UID", uid).replace("TOKEN-DIGEST", digest([uid, "dG9rZW4="])[:16])
    namespace.kubectl("apply", "--server-side", "--field-manager=baton-operator", "-f", "-", stdin=text)
    eventually(lambda: kubelet.history and kubelet.history[-1][1].total() == 6)
    revision = namespace.revisions()[0]
    kubelet.history.clear()
    namespace.call("DELETE", "services/smollm-decode-v3")
    namespace.patch("inferencepools/smollm", {"metadata": {"labels": {"upgraded": "true"}}})
    return revision


class TestOneOperator:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def operator(cls, server):
        with operator_of(server, BATON_RESYNC_SECONDS="3600"):
            yield

    @pytest.mark.slow
    def test_a_replaced_pool_rolls_with_one_extra_worker_of_each_role_and_loses_none(self, namespace, kubelet):
        running_pool(namespace, kubelet, **SIZES)
        namespace.kubectl("replace", "-f", "-", stdin=json.dumps(pool(model=OTHER, **SIZES)))
        new = namespace.status()["revision"]
        namespace.expect("Progressing", "False", "Complete")
        assert namespace.revisions() == [new, new]
        assert_held(kubelet, most=1, least=0)
        assert eventually(lambda: namespace.events().count("Complete") == 2) and "RollingOut" in namespace.events()

    @pytest.mark.slow
    def test_edits_and_a_revert_in_the_middle_of_a_rollout_lose_no_worker_and_leave_no_orphan(self, namespace, kubelet):
        first = running_pool(namespace, kubelet, **SIZES)
        kubelet.stops = lambda pod: False  # so the first old workers to drain keep their places
        second = namespace.edit(model=OTHER)["revision"]
        eventually(lambda: replicas(namespace, first) == [1, 2])
        time.sleep(STILL_SECONDS)
        assert replicas(namespace, second) == [1, 1]

        third = namespace.edit(model={"source": "org/third"})["revision"]
        kubelet.starts, kubelet.stops = lambda pod: label(pod, "revision") != third, lambda pod: True
        eventually(lambda: replicas(namespace, third) == [0, 1])
        kept = {name for name in serving(namespace, "decode") if first in name}
        assert namespace.edit(model={"source": "org/model"})["revision"] == first
        namespace.expect("Progressing", "False", "Complete")
        assert namespace.revisions() == [first, first] and kept < serving(namespace, "decode")
        assert_held(kubelet, most=1, least=0)

    @pytest.mark.slow
    def test_with_no_free_resources_the_status_says_so_and_no_surge_gets_through(self, namespace, kubelet):
        running_pool(namespace, kubelet, **SIZES)
        limit_workers(namespace, 5)
        new = namespace.edit(model=OTHER)["revision"]
        message = namespace.expect("Progressing", "False", "NoRoom")
        assert "exceeded quota" in message and "rollout.maxSurge to 0" in message
        namespace.expect("Ready", "True", "Serving")
        assert_held(kubelet, most=0, least=0)

        namespace.edit(rollout={"maxSurge": 0})
        namespace.expect("Progressing", "False", "Complete", seconds=90)
        assert namespace.revisions() == [new, new]
        assert_held(kubelet, most=0, least=-1)

    def test_without_surge_a_bad_revision_takes_one_worker_of_each_role_and_says_so(self, namespace, kubelet):
        old = running_pool(namespace, kubelet, rollout={"maxSurge": 0}, **SIZES)
        kubelet.starts = lambda pod: label(pod, "role") != "prefill"
        new = namespace.edit(model=OTHER)["revision"]
        eventually(lambda: replicas(namespace, new) == [1, 1])
        time.sleep(STILL_SECONDS)
        assert replicas(namespace, old) == [1, 2]
        assert "maxSurge 0" in (message := namespace.expect("Progressing", "True", "RollingOut"))
        assert message.endswith("short of 1 prefill")

    def test_a_typo_in_one_roles_template_costs_no_worker_even_without_surge(self, namespace, kubelet):
        old = running_pool(namespace, kubelet, rollout={"maxSurge": 0}, **SIZES)
        namespace.edit(prefill={"template": {"spec": {"nodeSelecter": {"a": "b"}}}})
        assert "nodeSelecter" in namespace.expect("Progressing", "False", "Rejected")
        assert (namespace.revisions(), replicas(namespace, old)) == ([old, old], [2, 3])
        namespace.edit(decode={"replicas": 4})
        assert replicas(namespace, old) == [2, 4]

    def test_the_last_prefill_worker_stays_until_no_router_needs_it(self, namespace, kubelet):
        revision = running_pool(namespace, kubelet, routing={"disaggregate": "always"})
        kubelet.stops = lambda pod: False
        namespace.edit(prefill={"replicas": 0})
        assert "BATON_PREFILL" not in variables(namespace.get("deployments/smollm-router"))
        time.sleep(STILL_SECONDS)
        assert replicas(namespace, revision) == [1, 1]
        kubelet.stops = lambda pod: True
        namespace.expect("Progressing", "False", "Complete")
        assert replicas(namespace, revision) == [0, 1]

    @pytest.mark.slow
    def test_old_workers_that_lack_a_node_are_not_taken_to_have_no_state(self, namespace, kubelet):
        kubelet.starts = lambda pod: not label(pod, "protocol")
        previous_pool(namespace, kubelet)
        namespace.expect("Progressing", "True", "RollingOut")
        kubelet.starts = lambda pod: False
        old = [name for name, pod in namespace.all("pods").items() if not label(pod, "protocol") and "decode" in name]

        def report(status):
            for name in old:
                namespace.patch(f"pods/{name}/status", {"status": status})

        report({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]})
        time.sleep(3 * STILL_SECONDS)
        assert old and "smollm-state" not in namespace.all("configmaps")
        crashed = {"name": "main", "image": "i", "imageID": "", "ready": False, "restartCount": 1}
        report({"conditions": [], "containerStatuses": [crashed | {"state": {"terminated": {"exitCode": 1}}}]})
        eventually(lambda: "smollm-state" in namespace.all("configmaps"))

    @pytest.mark.slow
    def test_a_pool_of_the_previous_release_gets_new_routers_with_new_workers(self, namespace, kubelet):
        kubelet.starts = lambda pod: not label(pod, "protocol")
        old = previous_pool(namespace, kubelet)
        assert "previous release" in namespace.expect("Progressing", "True", "RollingOut")
        gated = eventually(lambda: routers(namespace, "3"))
        assert all("readinessGates" in pod["spec"] for pod in gated)
        assert variables(namespace.get("deployments/smollm-router"))["BATON_DECODE"].startswith("dns://smollm-decode.")

        # New workers replace no old one until a new router is ready.
        kubelet.starts = lambda pod: not label(pod, "protocol") or label(pod, "role") != "router"
        eventually(lambda: any("readinessGates" not in pod["spec"] for pod in routers(namespace, "3")))
        assert replicas(namespace, old) == [2, 3]

        # A client that kept to one router would reach only one release's workers.
        kubelet.starts = lambda pod: not label(pod, "protocol") or label(pod, "role") == "router"
        eventually(lambda: namespace.get("services/smollm-router")["spec"]["sessionAffinity"] == "None")

        # The last old workers outlast the old routers.
        kubelet.starts, kubelet.stops = lambda pod: True, lambda pod: label(pod, "protocol") or label(pod, "revision")
        eventually(lambda: namespace.get("deployments/smollm-router")["spec"]["replicas"] == 0)
        time.sleep(STILL_SECONDS)
        assert replicas(namespace, old) == [1, 1] and routers(namespace, None)
        kubelet.stops = lambda pod: True
        namespace.expect("Progressing", "False", "Complete")
        eventually(lambda: len(namespace.all("deployments")) == 3)
        assert_held(kubelet, most=1, least=0)
        assert min(ready["router"] for _, ready in kubelet.history) >= 1
        assert label(namespace.get("deployments/smollm-router")["spec"]["template"], "protocol") == "3"
        assert namespace.get("services/smollm-router")["spec"]["sessionAffinity"] == "ClientIP"

    def test_a_pool_pinned_to_the_previous_release_serves_on_and_says_what_to_do(self, namespace, kubelet):
        old = previous_pool(namespace, kubelet, image="localhost/baton:previous-cpu", rollout={"maxSurge": 0})
        assert "Set spec.image" in namespace.expect("Progressing", "False", "OutdatedImage")
        namespace.expect("Ready", "True", "Serving")
        namespace.edit(decode={"replicas": 4})
        assert (namespace.revisions(), replicas(namespace, old)) == ([old, old], [2, 4])
        assert len(routers(namespace, None)) == 1 and not routers(namespace, "3")

    def test_a_drain_takes_one_worker_of_a_role_at_a_time(self, namespace, kubelet):
        def evict(name):
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            return namespace.call("POST", f"pods/{name}/eviction", json=eviction)

        running_pool(namespace, kubelet, **SIZES)
        first, second, _ = serving(namespace, "decode")
        kubelet.starts = lambda pod: False
        eventually(lambda: evict(first))
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(second)
        kubelet.starts = lambda pod: True
        eventually(lambda: evict(second))


@pytest.mark.slow
def test_two_copies_of_one_release_roll_a_pool_to_a_new_image_and_do_no_harm(server, namespace, kubelet):
    def writes():
        return sum(verb in WRITES for verb, _ in server.operator_requests(namespace.name))

    newer = {
        "BATON_IMAGE": "localhost/baton:2",
        "BATON_WORKER_IMAGE": "localhost/baton:2",
        "BATON_RESYNC_SECONDS": "0.1",
    }
    with release_of(server, namespace.name) as release:
        with process_of(server, release):
            old = running_pool(namespace, kubelet, **SIZES)
        token = namespace.get("secrets/smollm-token")["data"]
        kubelet.starts = lambda pod: False  # until both copies run
        with process_of(server, release, **newer), process_of(server, release, **newer):
            new = eventually(lambda: (revision := namespace.status()["revision"]) != old and revision)
            kubelet.starts = lambda pod: True
            namespace.expect("Progressing", "False", "Complete")
            assert namespace.revisions() == [new, new] and namespace.get("secrets/smollm-token")["data"] == token
            assert_held(kubelet, most=1, least=0)
            time.sleep(STILL_SECONDS)
            settled = writes()
            time.sleep(3 * STILL_SECONDS)
            assert writes() == settled and namespace.events().count("RollingOut") == 1


@pytest.mark.slow
def test_with_no_operator_a_deleted_pool_or_namespace_leaves_nothing(server, namespace, kubelet):
    with operator_of(server, namespace.name):
        running_pool(namespace, kubelet)
        namespace.create("second")
    namespace.call("DELETE", "inferencepools/smollm")
    kinds = "deployments,replicasets,pods,services,secrets,poddisruptionbudgets"
    eventually(lambda: "smollm" not in namespace.kubectl("get", kinds, "-o", "name"), interval=0.5)
    assert "second" in namespace.kubectl("get", kinds, "-o", "name")
    server.tools.kubectl("delete", "namespace", namespace.name, "--timeout=60s")
