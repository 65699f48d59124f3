"""Operators that stall, stop, or share a cluster. Each test starts its own, for its own namespace."""

import contextlib
import json
import select
import socket
import socketserver
import threading
from functools import partial

import pytest
import requests

from baton_operator.autoscaler.poller import RouterPoller
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.reconcile import Reconciler
from baton_operator.resources.objects import PoolKey
from baton_operator.settings import OperatorSettings
from benchmarks.harness.control_plane import CHART, WRITES
from tests.operator.harness import Namespace, main_container, operator_of, pool, process_of, release_of
from tests.support.apiserver import Refused, api_server
from tests.support.waiting import eventually


@pytest.fixture
def release(server, namespace):
    with release_of(server, namespace.name) as release:
        yield release


def passes(operator):
    lines = requests.get(f"{operator.url}/metrics").text.splitlines()
    return sum(float(line.split()[1]) for line in lines if line.startswith("baton_operator_reconciles_total"))


def wait_for_passes(operator, count):
    target = passes(operator) + count
    eventually(lambda: passes(operator) >= target)


@pytest.mark.slow
def test_a_settled_pool_causes_no_writes_and_a_restart_changes_nothing(server, namespace, release):
    def writes():
        return [request for request in server.operator_requests(namespace.name) if request[0] in WRITES]

    def versions():
        plurals = ("inferencepools", "deployments", "services", "secrets")
        return [each["metadata"]["resourceVersion"] for plural in plurals for each in namespace.all(plural).values()]

    with process_of(server, release, BATON_RESYNC_SECONDS="0.1") as operator:
        # The API server rewrites these quantities, which must not look like drift.
        namespace.serving_pool(decode={"resources": {"limits": {"cpu": 0.5, "memory": "1024Mi"}}})
        wait_for_passes(operator, 2)
        settled, before = writes(), versions()
        assert ("patch", "deployments") in settled
        wait_for_passes(operator, 4)
        assert writes() == settled
        operator.process.terminate()
        assert operator.process.wait(30) == 0

    with process_of(server, release, BATON_RESYNC_SECONDS="0.1") as operator:
        wait_for_passes(operator, 3)
        assert versions() == before

    namespace.call("DELETE", "inferencepools/smollm")
    assert namespace.all("inferencepools") == {}


@contextlib.contextmanager
def stalling_proxy(port):
    """Passes TCP through. After `stall()`, the connections that are open stay open and carry nothing."""
    live, closing = set(), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            live.add(self)
            with socket.create_connection(("127.0.0.1", port)) as upstream, contextlib.suppress(OSError):
                other = {self.request: upstream, upstream: self.request}
                while self in live and not closing.is_set():
                    for source in select.select(list(other), [], [], 0.1)[0]:
                        if not (data := source.recv(65536)):
                            return
                        if self in live:
                            other[source].sendall(data)
                closing.wait()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield proxy.server_address[1], live.clear
        finally:
            closing.set()
            proxy.shutdown()


@pytest.mark.slow
def test_an_edit_converges_although_every_connection_has_stalled(server, namespace):
    with (
        stalling_proxy(server.port) as (port, stall),
        operator_of(server, namespace.name, via_port=port, BATON_RESYNC_SECONDS="1"),
    ):
        namespace.serving_pool()
        stall()
        namespace.patch("inferencepools/smollm", {"spec": {"router": {"replicas": 3}}})
        # Sooner than kopf gives a silent watch up, which takes 70 s.
        eventually(lambda: namespace.get("deployments/smollm-router")["spec"]["replicas"] == 3, seconds=55)


@pytest.mark.slow
def test_it_outlives_an_api_server_whose_history_is_gone_and_the_loss_of_its_rights(tmp_path):
    def follows(replicas, seconds=60):
        namespace.patch("inferencepools/smollm", {"spec": {"router": {"replicas": replicas}}})
        eventually(lambda: namespace.get("deployments/smollm-router")["spec"]["replicas"] == replicas, seconds)

    with api_server(tmp_path) as server:
        server.tools.helm("install", "first", CHART, "--set", "watchNamespace=default")
        namespace = Namespace(server, "team")
        # With no periodic resync, only a watch can bring it an edit.
        with operator_of(server, namespace.name, BATON_RESYNC_SECONDS="3600") as operator:
            namespace.serving_pool()
            server.stop_api()
            server.start_api()  # it has no events from before its start, so every watch has expired
            follows(3)

            binding = namespace.kubectl("get", "rolebinding", "-o", "json")
            namespace.kubectl("delete", "rolebinding", "--all")
            server.stop_api()
            server.start_api()
            eventually(lambda: "The watches have failed" in operator.log.read_text(), 180)
            namespace.kubectl("create", "-f", "-", stdin=json.dumps(_as_new(json.loads(binding)["items"][0])))
            follows(4, seconds=90)
            assert operator.process.poll() is None and requests.get(f"{operator.url}/health").ok


@pytest.mark.slow
def test_a_new_pull_policy_reaches_the_workers(server, namespace):
    def policies():
        return {main_container(each)["imagePullPolicy"] for each in namespace.all("deployments").values()}

    with operator_of(server, namespace.name):
        namespace.create()
    with operator_of(server, f"{namespace.name},image.pullPolicy=Never"):
        eventually(lambda: policies() == {"Never"})


@pytest.mark.slow
def test_a_second_release_says_why_it_stands_by_and_takes_over_after_an_uninstall(server, namespace, release):
    def image():
        return main_container(namespace.get("deployments/smollm-router"))["image"]

    with process_of(server, release):
        assert namespace.create()["operator"].endswith(f":{release}-operator")
    before = namespace.all("deployments")
    with operator_of(server, namespace.name, BATON_IMAGE="localhost/baton:2", BATON_RESYNC_SECONDS="0.1") as second:
        wait_for_passes(second, 5)  # the first has no process now, as during its upgrade
        assert namespace.all("deployments") == before
        assert namespace.events().count("OtherOperator") == 1
        eventually(lambda: f":{release}-operator" in second.log.read_text())

        server.tools.helm("uninstall", release)
        eventually(lambda: image() == "localhost/baton:2")
        assert namespace.status()["operator"].endswith(f":{second.release}-operator")


def _as_new(found):
    return found | {"metadata": {"name": found["metadata"]["name"]}}


def test_an_operator_for_two_namespaces_serves_both_and_no_third(server):
    first, second, third = (Namespace(server, f"named-{number}") for number in range(3))
    third.call("POST", "inferencepools", json=pool())
    # It has no rights in the one that is gone.
    named = {"BATON_NAMESPACE": f"gone,{first.name},{second.name}"}
    with operator_of(server, f"{first.name},watchNamespaces={{{second.name}}}", **named) as operator:
        first.serving_pool()
        second.create()
        metrics = f"{operator.url}/metrics"
        eventually(
            lambda: all(f'pools{{ready="{state}"}} 1.0' in requests.get(metrics).text for state in ("true", "false"))
        )
        assert all("gone" in line for line in operator.log.read_text().splitlines() if "forbidden" in line)
    assert not third.all("deployments") and not server.operator_requests(third.name)
    third.call("DELETE", "inferencepools/smollm")


@pytest.mark.slow
def test_a_namespaced_operator_keeps_to_its_own_pools(server, namespace):
    group = "inference.networking.k8s.io"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    their_crd = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"inferencepools.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "InferencePool", "plural": "inferencepools"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    namespace.kubectl("apply", "-f", "-", stdin=json.dumps(their_crd))
    their_pool = json.dumps(pool() | {"apiVersion": f"{group}/v1"})
    theirs = eventually(lambda: namespace.kubectl("create", "-f", "-", "-o", "json", stdin=their_pool))
    namespace.kubectl("create", "service", "clusterip", "smollm-router", "--tcp=80")

    with operator_of(server, namespace.name, BATON_RESYNC_SECONDS="0.2") as operator:
        namespace.create()
        namespace.expect("Ready", "False", "Conflict")
        namespace.call("DELETE", "services/smollm-router")  # no watch sees this: the periodic resync must
        namespace.expect("Ready", "False", "Starting")
        namespace.start_pods()
        namespace.kubectl("wait", "bpool/smollm", "--for", "condition=Ready")
        assert "org/model" in namespace.kubectl("get", "bpool")
        with pytest.raises(Refused, match="forbidden"):
            server.tools.kubectl("get", "secrets", "--namespace", "default", "--token", operator.token)

    assert json.loads(namespace.kubectl("get", f"inferencepools.{group}/smollm", "-o", "json")) == json.loads(theirs)


@pytest.fixture
def cluster(server, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    kubeconfig = server.tools.environment["KUBECONFIG"]
    monkeypatch.setattr("kubernetes.config.kube_config.KUBE_CONFIG_DEFAULT_LOCATION", kubeconfig)
    return KubeClient()


def test_a_reconcile_that_meets_a_conflict_is_retried_without_the_writes_that_it_made(cluster, namespace, monkeypatch):
    def apply(wanted, live, dry_run=False):
        if wanted["kind"] == "Deployment" and conflicts:
            raise conflicts.pop()
        written.append(wanted["kind"])
        return KubeClient.apply(cluster, wanted, live, dry_run)

    conflicts, written = [ApiError(409, "modified")] * 2, []
    monkeypatch.setattr(cluster, "apply", apply)
    namespace.call("POST", "inferencepools", json=pool())
    reconciler = Reconciler(cluster, OperatorSettings(image="localhost/baton:1"), RouterPoller(300))
    reconcile = partial(reconciler.reconcile, PoolKey(namespace.name, "smollm"), None)
    with pytest.raises(ApiError):
        reconcile()
    first = set(written)
    written.clear()
    with pytest.raises(ApiError):
        reconcile()
    reconcile()
    assert "Service" in first and first.isdisjoint(written) and len(namespace.all("deployments")) == 3


def test_an_object_made_between_the_read_and_the_apply_is_not_taken_over(cluster, namespace):
    theirs = namespace.call("POST", "secrets", json={"metadata": {"name": "taken"}})
    ours = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "taken", "namespace": namespace.name}}
    with pytest.raises(ApiError) as refusal:
        cluster.apply(ours | {"data": {"token": "YQ=="}}, live=None)
    assert refusal.value.status == 409
    assert namespace.get("secrets/taken") == theirs


@pytest.mark.slow
def test_an_uninstall_deletes_no_pool_and_leaves_none_stuck(tmp_path):
    with api_server(tmp_path) as server:
        tools = server.tools
        tools.helm("install", "baton", CHART)
        eventually(lambda: tools.kubectl("apply", "-f", "-", stdin=json.dumps(pool())))
        tools.helm("uninstall", "baton")
        assert "baton-operator" not in tools.kubectl("get", "deployments,clusterroles,clusterrolebindings")
        assert "smollm" in tools.kubectl("get", "bpool")
        tools.helm("install", "baton", CHART)  # finds the CRD that it left
        tools.helm("uninstall", "baton")
        tools.kubectl("delete", "bpool/smollm", "--timeout=20s")
