"""A pool on real pods, reached only through the API server, so that the tests can run outside kind."""

import contextlib
import json
import os
import secrets
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness.control_plane import free_ports, running
from tests.operator.harness import pool
from tests.support.tools import tool
from tests.support.waiting import eventually

IMAGE = os.environ.get("E2E_IMAGE", "localhost/baton:dev")
RELEASE = ["baton", "--namespace", "baton-system"]

# Run in a pod, because a port-forward goes past the cluster's DNS and the Service's address.
_FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=10).read().decode())"


def install(tools, chart, image, *values, release=RELEASE):
    """Or upgrade."""
    repository, _, tag = image.rpartition(":")
    strings = f"image.repository={repository},image.tag={tag}"
    strings += f",redisImage={redis}" if (redis := os.environ.get("E2E_REDIS_IMAGE")) else ""
    tools.helm("upgrade", "--install", *release, chart, "--set-string", strings, *(f"--set={each}" for each in values))
    tools.kubectl("rollout", "status", f"deployment/{release[0]}-operator", *release[1:], "--timeout=3m")


class Pool:
    def __init__(self, tools, namespace, scratch):
        self.tools, self.namespace, self.scratch = tools, namespace, scratch

    def kubectl(self, *arguments, stdin=None):
        return self.tools.kubectl("--namespace", self.namespace, *arguments, stdin=stdin)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def apply(self, **spec):
        self.kubectl("apply", "-f", "-", stdin=json.dumps(pool(**spec)))

    def edit(self, **spec):
        self.kubectl("patch", "bpool/smollm", "--type=merge", "-p", json.dumps({"spec": spec}))

    def expect(self, kind, reason, saying=""):
        def condition():
            pool = self.get("bpool/smollm")
            assert pool["status"]["observedGeneration"] == pool["metadata"]["generation"]
            found = next(each for each in pool["status"]["conditions"] if each["type"] == kind)
            assert found["reason"] == reason and saying in found["message"], found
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

    def admin(self, client, action, **body):
        return client.post(str(client.base_url).replace("/v1/", f"/admin/{action}"), body=body, cast_to=object)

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

    @contextlib.contextmanager
    def load(self, prompts, max_tokens, clients, pause=0, must_succeed=True):
        """Streams from a pod, through the Service. It yields a function that gives each outcome so far."""
        name, url = f"load-{secrets.token_hex(2)}", self.get("bpool/smollm")["status"]["url"]
        plan = {"url": url, "prompts": prompts, "max_tokens": max_tokens, "clients": clients, "pause": pause}
        locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        command = ["python", "-u", "-c", Path(__file__).with_name("client.py").read_text(), json.dumps(plan)]
        spec = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 300,
            "securityContext": {"runAsNonRoot": True, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "main", "image": IMAGE, "command": command, "securityContext": locked}],
        }
        self.kubectl(
            "create",
            "-f",
            "-",
            stdin=json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}),
        )
        self.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=2m")
        outcomes = []

        def so_far():
            outcomes[:] = map(json.loads, self.kubectl("logs", name).splitlines())
            return outcomes

        yield so_far
        if not must_succeed:
            self.kubectl("delete", "pod", name, "--grace-period=1")
            return
        # Requests that are open must end too: one that hangs is a failure like any other.
        self.kubectl("exec", name, "--", "python", "-c", "import os; os.kill(1, 15)")
        self.kubectl("wait", f"pod/{name}", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=3m")
        failures = [outcome for outcome in so_far() if "error" in outcome]
        print(f"{len(outcomes)} requests, {len(failures)} failed", *failures[:3])
        assert outcomes and failures == []

    def wait_until_clean(self):
        def clean():
            states = ("in_use", "quarantined")
            return not any(
                self.metric(role, "baton_kv_pages", state=state) for role in ("prefill", "decode") for state in states
            )

        eventually(clean, seconds=5)
