"""A real operator, router and workers. The test plays the kubelet, and says that those servers are the pool's pods."""

import base64
import socket
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import pytest

from benchmarks.harness.control_plane import WRITES
from tests.operator.harness import main_container, operator_of, variables
from tests.support.apiserver import Refused
from tests.support.calls import Call
from tests.support.engine_faults import without_native_kernels, without_rdma
from tests.support.pool import Server, fetch, prompt
from tests.support.retrieval import tiny_encoder
from tests.support.waiting import eventually

ADDRESS = {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]}
READY = ADDRESS | {"conditions": [{"type": "Ready", "status": "True"}]}
SLEEPY = {role: {"replicas": 0, "maxReplicas": 2} for role in ("prefill", "decode")}


@pytest.fixture(scope="module", autouse=True)
def operator(server):
    with operator_of(server, BATON_SCALE_DOWN_SECONDS="10") as operator:
        yield operator


@pytest.fixture
def start(namespace, numbered_model, tmp_path):
    def start(command, **settings):
        token = base64.b64decode(namespace.get("secrets/smollm-token")["data"]["token"]).decode()
        defaults = {"model": numbered_model, "pool_token": token, "forked": True, "kv_cache_tokens": 4096}
        defaults["state_from_operator"] = command == "router"  # as the operator starts it
        server = servers.enter_context(Server(command, tmp_path, **defaults | settings))
        if command == "router":
            namespace.add_pod("smollm-router", READY, urlsplit(server.url).port)
        return server

    with ExitStack() as servers:
        yield start


def desired(namespace):
    return [namespace.status()[role]["desired"] for role in SLEEPY]


@pytest.mark.slow
def test_an_idle_pool_sleeps_a_request_wakes_it_and_the_status_shows_the_path(server, namespace, start):
    namespace.serving_pool(**SLEEPY)
    prefill, decode = start("prefill"), start("decode")
    router = start("router", prefill=prefill.url, decode=decode.url, disaggregate="always", wait_for_workers=True)
    assert Call(router, prompt(300, 0), 2).wait().done
    transfer = eventually(lambda: namespace.status()["transfer"])
    assert transfer["path"] == "shared-memory" and transfer["megabytesPerSecond"] > 0

    eventually(lambda: desired(namespace) == [0, 0])
    prefill.stop(), decode.stop(), namespace.start_pods()
    namespace.expect("Ready", "True", "Asleep")
    assert router.probe("/ready") == 200 and fetch(f"{router.url}/v1/models")[0] == 200
    assert desired(namespace) == [0, 0] and namespace.status()["transfer"] == transfer

    call = Call(router, prompt(300, 1), 2)
    namespace.expect("Ready", "True", "Waking")
    assert [each["spec"]["replicas"] for each in namespace.all("deployments").values()] == [1, 1, 2]
    prefill.start(), decode.start()
    assert call.wait().done
    assert {"Scaled", "Asleep", "Waking", "TransferPath"} <= set(namespace.events())
    assert namespace.get("inferencepools/smollm")["metadata"]["generation"] == 1
    assert {resource for verb, resource in server.operator_requests(namespace.name) if verb in WRITES} >= {"events"}


@pytest.mark.slow
def test_a_worker_that_lacks_rdma_or_is_downloading_says_so_through_the_status(namespace, start, tmp_path, monkeypatch):
    revision = namespace.create(transfer={"transport": "rdma"})["revision"]
    pod = namespace.add_pod(f"smollm-decode-{revision}", ADDRESS)
    decode = start("decode", transport="rdma", prepare=partial(without_rdma, tmp_path))
    start("router", decode=decode.url)
    message = namespace.expect("Ready", "False", "NoRdma")
    assert pod in message and "resources.limits" in message
    assert (decode.probe("/health"), decode.probe("/ready")) == (200, 503)

    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent_hub.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        decode.stop()
        decode._forked = False  # the hub's client reads its variables as it is imported
        decode.start(transport="auto", model="org/model")
        eventually(lambda: f"Pod {pod} is downloading the model" in namespace.expect("Ready", "False", "Starting"))
    assert eventually(lambda: {"NoRdma", "Downloading"} <= set(namespace.events()))


@pytest.mark.slow
def test_a_worker_that_fell_to_plain_torch_serves_and_degrades_its_pool_unless_that_was_named(namespace, start):
    revision = namespace.serving_pool(prefill={"replicas": 0})
    pod = namespace.add_pod(f"smollm-decode-{revision}", READY)
    decode = start("decode", revision=revision, prepare=without_native_kernels)
    router = start("router", decode=decode.url)
    message = namespace.expect("Degraded", "True", "SlowPath", seconds=60)
    assert pod in message and "plain torch" in message and "were not built" in message
    assert Call(router, prompt(20, 0), 2).wait().done and namespace.expect("Ready", "True", "Serving")
    header, row = (line.split() for line in namespace.kubectl("get", "bpool").splitlines())
    assert row[header.index("DEGRADED")] == "True"
    assert eventually(lambda: namespace.events().count("SlowPath")) == 1

    decode.stop()
    decode.start(kernels="torch")
    namespace.expect("Degraded", "False", "NoSlowPath", seconds=60)


@pytest.mark.slow
def test_an_autoscaled_pool_whose_router_will_not_report_says_so_and_keeps_its_size(namespace, start):
    namespace.serving_pool(**SLEEPY)
    start("router", decode=start("decode").url, pool_token="another")
    assert namespace.expect("Progressing", "False", "NoReports").endswith("it answers 401")
    assert desired(namespace) == [1, 1]


@pytest.mark.slow
def test_a_pool_of_an_encoder_loses_its_prefill_and_gets_none_in_a_rollout(namespace, start, tmp_path):
    def replicas():
        return {name.split("-")[1]: each["spec"]["replicas"] for name, each in namespace.all("deployments").items()}

    revision = namespace.serving_pool()
    decode = start("decode", model=tiny_encoder(tmp_path / "bert", "bert"), revision=revision)
    router = start("router", decode=decode.url)
    eventually(lambda: namespace.status()["withoutPrefill"] and desired(namespace) == [0, 1], 60)
    assert "BATON_PREFILL" not in variables(namespace.get("deployments/smollm-router"))
    assert replicas()["prefill"] == 1  # until the router that would use it has gone
    for name in namespace.all("pods"):
        namespace.call("DELETE", f"pods/{name}")
    router.stop(), namespace.start_pods()
    eventually(lambda: replicas() == {"prefill": 0, "decode": 1, "router": 2})

    newer = namespace.edit(model={"maxContextTokens": 128})["revision"]
    assert newer != revision and namespace.get(f"deployments/smollm-prefill-{newer}")["spec"]["replicas"] == 0
    assert "withoutPrefill" not in namespace.edit(model={"source": "another/model"}) and desired(namespace) == [1, 1]


def test_the_media_hosts_reach_only_the_routers(namespace):
    revision = namespace.create()["revision"]
    fields = {"mediaHosts": ["*.example.com", "[::1]:9000"]}
    assert namespace.edit(router=fields)["revision"] == revision
    found = {each["name"]: each for each in main_container(namespace.get("deployments/smollm-router"))["env"]}
    assert found["BATON_MEDIA_HOSTS"]["value"] == "*.example.com,[::1]:9000"
    with pytest.raises(Refused, match="must be a host"):
        namespace.edit(router={"mediaHosts": ["https://example.com/"]})
