"""The life of a pool on real pods. The test reaches them only through the API server, so it can run outside kind."""

import contextlib
import json
import os
from urllib.parse import urlsplit

import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.apiserver import eventually, free_ports, running
from tests.support.tools import ROOT, tool

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(1800)]

# Run in a pod, because a port-forward goes past the cluster's DNS and the Service's address.
_FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=10).read().decode())"


class Pool:
    def __init__(self, tools, namespace, scratch):
        self.tools, self.namespace, self.scratch = tools, namespace, scratch

    def kubectl(self, *arguments, stdin=None):
        return self.tools.kubectl("--namespace", self.namespace, *arguments, stdin=stdin)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def edit(self, **spec):
        self.kubectl("patch", "bpool/smollm", "--type=merge", "-p", json.dumps({"spec": spec}))

    def expect(self, kind, reason):
        def condition():
            pool = self.get("bpool/smollm")
            assert pool["status"]["observedGeneration"] == pool["metadata"]["generation"]
            found = next(each for each in pool["status"]["conditions"] if each["type"] == kind)
            assert found["reason"] == reason, found
            return found

        found = eventually(condition, seconds=600, interval=2)
        print(f"{kind}: {reason}: {found['message']}")
        return found

    def pods(self, role):
        pods = self.get("pods", "-l", f"serving.baton.dev/role={role}")["items"]
        return [pod["metadata"]["name"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def ready_workers(self):
        """As the router sees them, asked at the pool's own URL."""
        url = self.get("bpool/smollm")["status"]["url"]
        answer = self.kubectl("exec", self.pods("prefill")[0], "--", "python", "-c", _FETCH, f"{url}/workers")
        return sorted(worker["role"] for worker in json.loads(answer) if worker["ready"])

    def nixl_bytes(self):
        return self.metric("prefill", "baton_kv_transfer_bytes_total", transport="nixl")

    def metric(self, role, name, **labels):
        """Summed over the role's pods."""
        paths = [f"/api/v1/namespaces/{self.namespace}/pods/{pod}:8000/proxy/metrics" for pod in self.pods(role)]
        return sum(
            sample.value
            for path in paths
            for family in text_string_to_metric_families(self.tools.kubectl("get", "--raw", path))
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    @contextlib.contextmanager
    def client(self, key="unused"):
        (port,) = free_ports(1)
        log = self.scratch / f"port-forward-{port}.log"
        command = [tool("kubectl"), "port-forward", "-n", self.namespace, "service/smollm-router", f"{port}:8000"]
        with running(command, log, env=self.tools.environment):
            eventually(lambda: "Forwarding from" in log.read_text())
            with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0) as client:
                yield client

    def ask_for_capital(self, country, capital):
        """The KV of a new prompt must cross by NIXL."""
        before = self.nixl_bytes()
        with self.client() as client:
            stream = client.chat.completions.create(
                model=client.models.list().data[0].id,
                messages=[{"role": "user", "content": f"What is the capital of {country}?"}],
                temperature=0,
                max_tokens=16,
                stream=True,
            )
            pieces = [chunk.choices[0].delta.content for chunk in stream if chunk.choices[0].delta.content]
        moved = eventually(lambda: self.nixl_bytes() - before, interval=1)
        print(f"{''.join(pieces)!r} in {len(pieces)} chunks, after {moved:.0f} bytes by NIXL")
        assert len(pieces) > 1 and capital in "".join(pieces)
        assert moved > 0


@pytest.fixture
def example():
    example = yaml.safe_load((ROOT / "examples/kind.yaml").read_text())
    model = example["spec"]["model"]
    model["source"] = os.environ.get("E2E_MODEL", model["source"])
    return example


def test_the_life_of_a_pool(tools, namespace, tmp_path, example):
    pool = Pool(tools, namespace, tmp_path)
    model = example["spec"]["model"]

    pool.kubectl("apply", "-f", "-", stdin=json.dumps(example))
    assert pool.expect("Ready", "Serving")["status"] == "True"
    print(pool.kubectl("get", "bpool"))
    eventually(lambda: pool.ready_workers() == ["decode", "prefill"], interval=1)
    pool.ask_for_capital("France", "Paris")

    # More replicas: the running workers stay, and the router finds the new one.
    first = pool.pods("decode")
    pool.edit(decode={"replicas": 2})
    eventually(lambda: pool.ready_workers() == ["decode", "decode", "prefill"], seconds=600, interval=3)
    eventually(lambda: pool.get("bpool/smollm")["status"]["decode"] == {"desired": 2, "ready": 2, "updated": 2})
    assert set(first) < set(pool.pods("decode"))
    pool.edit(decode={"replicas": 1})

    # A deleted Deployment comes back, and its new pod pairs with the decode worker that stayed.
    (lost,) = pool.pods("prefill")
    pool.kubectl("delete", "deployment", "-l", "serving.baton.dev/role=prefill")
    pool.kubectl("wait", f"pod/{lost}", "--for=delete", "--timeout=3m")
    pool.expect("Progressing", "Complete")
    assert pool.ready_workers() == ["decode", "prefill"]
    pool.ask_for_capital("Italy", "Rome")

    # A roll to a model that does not exist: the status has the worker's own words, and the old revision serves.
    pool.edit(model={"source": "/no/such/model"})
    assert "/no/such/model" in pool.expect("Progressing", "PodFailed")["message"]
    pool.expect("Ready", "Serving")
    with pool.client() as client:
        name = client.models.list().data[0].id
        assert client.completions.create(model=name, prompt="One, two,", max_tokens=2).usage.completion_tokens == 2

    # A roll that works leaves only its own workers.
    old = pool.pods("decode")
    pool.edit(model=model | {"name": "renamed"})
    pool.expect("Progressing", "Complete")
    assert len(pool.get("deployments")["items"]) == 3
    eventually(lambda: not set(old) & set(pool.pods("decode")), interval=1)
    eventually(lambda: pool.ready_workers() == ["decode", "prefill"], seconds=120, interval=2)
    pool.ask_for_capital("Japan", "Tokyo")

    pool.kubectl("delete", "bpool/smollm")
    kinds = "bpool,deployments,replicasets,pods,services,endpointslices,secrets"
    eventually(lambda: pool.kubectl("get", kinds, "-o", "name") == "", seconds=180, interval=2)


def test_a_pool_is_given_keys_and_a_stream_outlives_its_pod(tools, namespace, tmp_path, example):
    pool, spec = Pool(tools, namespace, tmp_path), example["spec"]
    spec["model"] |= {"name": "model", "dtype": "float32"}  # in bfloat16, a resumed stream may take another turn
    spec["prefill"]["replicas"], spec["decode"]["replicas"] = 0, 2
    pool.kubectl("apply", "-f", "-", stdin=json.dumps(example))
    pool.expect("Ready", "Serving")
    (open_router,), workers = pool.pods("router"), pool.pods("decode")

    # The Secret is missing: the status names it, and no router is left open.
    pool.edit(router={"apiKeySecretName": "keys"})
    assert "/secrets/keys holds no key" in pool.expect("Ready", "PodFailed")["message"]
    pool.kubectl("wait", f"pod/{open_router}", "--for=delete", "--timeout=1m")
    pool.kubectl("create", "secret", "generic", "keys", "--from-literal=team=first")
    pool.kubectl("delete", "pod", *pool.pods("router"))  # sooner than the kubelet's next try
    pool.expect("Ready", "Serving")
    assert pool.pods("decode") == workers

    with pool.client("first") as client:

        def admits(key):
            with contextlib.suppress(openai.AuthenticationError):
                return client.with_options(api_key=key).models.list().data

        def seen_by_router():
            return client.get(str(client.base_url).replace("/v1/", "/workers"), cast_to=object)

        assert admits("first") and not admits("second")
        eventually(lambda: sum(worker["ready"] for worker in seen_by_router()) == 2, seconds=600, interval=1)

        request = {"model": "model", "prompt": "One, two,", "max_tokens": 300, "temperature": 0}
        request["extra_body"] = {"ignore_eos": True}
        with client.completions.create(**request, stream=True) as stream:
            text = next(stream).choices[0].text
            (busy,) = eventually(lambda: [worker["url"] for worker in seen_by_router() if worker["running"]])
            address = f"--field-selector=status.podIP={urlsplit(busy).hostname}"
            pool.kubectl("delete", "pod", address, "--wait=false")
            text += "".join(chunk.choices[0].text for chunk in stream)
        assert pool.metric("router", "baton_resumptions_total") == 1
        assert text == client.completions.create(**request).choices[0].text

        # The port-forward ends with the router's process, so this shows that a new key needs no restart.
        pool.kubectl("patch", "secret/keys", "-p", json.dumps({"stringData": {"team": "second"}}))
        pool.kubectl("annotate", "pod", *pool.pods("router"), "nudge=1")  # the kubelet then refreshes its volumes
        eventually(lambda: admits("second") and not admits("first"), seconds=180, interval=1)
