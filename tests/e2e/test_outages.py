"""Pods that are lost, evicted or deleted early, and a second release."""

import json
import time

import pytest

from benchmarks.harness.control_plane import CHART
from tests.e2e.pool import IMAGE, RELEASE, install
from tests.e2e.tiny import WORKERS, pool_with, start
from tests.support.apiserver import Refused
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1200)]

QUEUE_SECONDS = 10


def test_without_its_only_decode_worker_a_pool_holds_requests_and_then_answers_503(pool):
    def waited_in_vain(outcomes):
        failures = [each for each in outcomes() if "error" in each]
        return len(failures) >= 2 and failures  # the second was sent after every probe had noticed

    start(pool, prefill=0, decode=1, routing={"queueTimeoutSeconds": QUEUE_SECONDS})
    with pool.load([8], max_tokens=2, clients=1, pause=1, must_succeed=False) as outcomes:
        eventually(outcomes, 60, 1)
        pool.kubectl("create", "quota", "none", "--hard=pods=0")
        pool.kubectl("delete", "pod", *pool.pods("decode"))
        for failure in eventually(lambda: waited_in_vain(outcomes), 90, 1):
            assert "503" in failure["error"] and failure["seconds"] >= QUEUE_SECONDS - 1
        (endpoints,) = pool.get("endpointslices", "-l", "kubernetes.io/service-name=smollm-router")["items"]
        assert {each["conditions"]["ready"] for each in endpoints["endpoints"]} == {True}
        with pytest.raises(Refused, match="ServiceUnavailable"):
            pool.kubectl(
                "get", "--raw", f"/api/v1/namespaces/{pool.namespace}/pods/{pool.pods('router')[0]}:8000/proxy/ready"
            )

        seen = len(outcomes())
        pool.kubectl("delete", "quota", "none")
        pool.kubectl("rollout", "restart", "deployment", "-l", "serving.baton.dev/role=decode")  # ends its back-off
        eventually(lambda: any("digest" in each for each in outcomes()[seen:]), 300, 1)


def test_evicting_every_router_fails_no_request_and_the_status_says_when_one_cannot_be_scheduled(pool, tools, request):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{pool.namespace}/pods/{name}/eviction"
        return pool.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    start(pool, prefill=0, decode=1)
    eventually(lambda: (routers := pool.get("bpool/smollm")["status"]["router"])["ready"] == routers["desired"], 120, 1)
    nodes = tools.kubectl("get", "nodes", "--field-selector=spec.unschedulable=false", "-o", "name").split()
    request.addfinalizer(lambda: tools.kubectl("uncordon", *nodes))
    with pool.load([40], max_tokens=20, clients=3, pause=0.2) as outcomes:
        first, *others = pool.pods("router")
        tools.kubectl("cordon", *nodes)
        evict(first)
        pool.expect("Progressing", "NoRoom", "short of a router")
        with pytest.raises(Refused, match="disruption budget"):
            evict(others[0])

        tools.kubectl("uncordon", *nodes)
        eventually(lambda: evict(others[0]), 120, 1)
        pool.kubectl("wait", "pod", first, *others, "--for=delete", "--timeout=2m")
        seen = len(outcomes())
        eventually(lambda: len(outcomes()) > seen + 5, 60, 1)


def test_a_pod_that_is_deleted_in_its_first_seconds_exits_at_once(pool):
    def running(role):
        pods = pool.get("pods", "-l", f"serving.baton.dev/role={role}", "--field-selector=status.phase=Running")
        return [pod["metadata"]["name"] for pod in pods["items"] if "deletionTimestamp" not in pod["metadata"]]

    no_delay = {"spec": {"containers": [{"name": "main", "lifecycle": None}]}}
    router = {"replicas": 1, "template": no_delay}
    pool.apply(model={"source": "/old"}, prefill={"replicas": 0}, decode=WORKERS, router=router)
    for seconds in (0, 0.3, 1, 3):
        names = eventually(lambda: len(found := running("decode") + running("router")) == 2 and found, 120)
        time.sleep(seconds)
        pool.kubectl("delete", "pod", *names, "--timeout=45s")  # their grace periods are 310 and 610 s


def test_a_second_release_leaves_the_pods_alone_until_the_first_is_uninstalled(
    tools, unserved_namespace, tmp_path, models, next_image, request
):
    def images():
        return {pod["spec"]["containers"][0]["image"] for pod in pool.get("pods")["items"]}

    pool, second = pool_with(models, tools, unserved_namespace, tmp_path), ["second", *RELEASE[1:]]
    install(tools, CHART, IMAGE, f"watchNamespace={pool.namespace}")
    start(pool, prefill=0, decode=1, router={"replicas": 1})
    request.addfinalizer(lambda: tools.helm("uninstall", *second, "--ignore-not-found"))
    install(tools, CHART, next_image, f"watchNamespace={pool.namespace}", "installCRD=false", release=second)
    eventually(lambda: "leaves this pool to" in pool.kubectl("events", "--for", "bpool/smollm"), 60, 1)
    assert images() == {IMAGE}

    tools.helm("uninstall", *RELEASE)
    eventually(lambda: next_image in images(), 90, 1)
    assert pool.get("bpool/smollm")["status"]["operator"].endswith(":second-operator")
