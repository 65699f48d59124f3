"""The operator as the chart would run it, and a namespace in which a test plays the user and the controllers."""

import contextlib
import json
import secrets
import sys
from types import SimpleNamespace

import requests
import yaml

from baton.config.spec import API_VERSION, KIND
from benchmarks.harness.control_plane import CHART, free_ports, isolated_environment, running
from tests.support.apiserver import Refused
from tests.support.tools import ROOT
from tests.support.waiting import eventually

_ROOTS = {
    "inferencepools": f"apis/{API_VERSION}",
    "deployments": "apis/apps/v1",
    "poddisruptionbudgets": "apis/policy/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
}


@contextlib.contextmanager
def operator_of(server, watch="", via_port=None, **overrides):
    """Install the chart, run its operator, and uninstall it."""
    with release_of(server, watch) as release, process_of(server, release, via_port, **overrides) as operator:
        yield operator


@contextlib.contextmanager
def release_of(server, watch=""):
    release, values = f"release-{secrets.token_hex(4)}", f"installCRD=false,watchNamespace={watch},workerImage.tag=cpu"
    server.tools.helm("install", release, CHART, "--set", values)
    try:
        yield release
    finally:
        server.tools.helm("uninstall", release, "--ignore-not-found")


@contextlib.contextmanager
def process_of(server, release, via_port=None, **overrides):
    """Run a process with the variables of the release's Deployment and the rights of its service account."""
    tools = server.tools
    pod = json.loads(tools.kubectl("get", "deployment", f"{release}-operator", "-o", "json"))["spec"]["template"][
        "spec"
    ]
    token = tools.kubectl("create", "token", pod["serviceAccountName"]).strip()
    (port,) = free_ports(1)
    environment = isolated_environment(server.kubeconfig(token, via_port))
    environment |= {variable["name"]: variable.get("value", "") for variable in pod["containers"][0]["env"]}
    environment |= {"BATON_HOST": "127.0.0.1", "BATON_PORT": str(port)} | overrides
    log, url = server.folder / f"{release}-{port}.log", f"http://127.0.0.1:{port}"
    with running([sys.executable, "-m", "baton_cli", *pod["containers"][0]["args"]], log, env=environment) as process:
        try:
            eventually(lambda: requests.get(f"{url}/ready").ok, seconds=60)
            yield SimpleNamespace(process=process, url=url, log=log, release=release, token=token)
        finally:
            print(log.read_text())


def pool(name="smollm", **spec):
    spec = {"model": {"source": "org/model"}} | spec
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec}


def pool_in(example):
    return next((each for each in yaml.safe_load_all(example.read_text()) if each.get("kind") == KIND), None)


POOL_EXAMPLES = sorted(filter(pool_in, (ROOT / "examples").glob("*.yaml")))


def main_container(deployment):
    return next(each for each in deployment["spec"]["template"]["spec"]["containers"] if each["name"] == "main")


def variables(deployment):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in main_container(deployment)["env"]}


class Namespace:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.http = requests.Session()
        self.http.trust_env, self.http.verify = False, str(server.certificate)
        self.http.headers["Authorization"] = f"Bearer {server.admin_token}"
        # Every pod that a test makes from our templates must meet the strictest Pod Security Standard.
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.http.post(f"{server.url}/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()

    def kubectl(self, *arguments, stdin=None):
        return self.server.tools.kubectl("--namespace", self.name, *arguments, stdin=stdin)

    def call(self, method, path, **options):
        root = _ROOTS.get(path.partition("/")[0], "api/v1")
        response = self.http.request(method, f"{self.server.url}/{root}/namespaces/{self.name}/{path}", **options)
        if not response.ok:
            raise Refused(response.json()["message"])
        return response.json()

    def get(self, path):
        return self.call("GET", path)

    def all(self, plural):
        return {each["metadata"]["name"]: each for each in self.get(plural)["items"]}

    def patch(self, path, changes):
        return self.call("PATCH", path, json=changes, headers={"Content-Type": "application/merge-patch+json"})

    def create(self, name="smollm", **spec):
        """Return the pool's status once the operator has seen it."""
        self.call("POST", "inferencepools", json=pool(name, **spec))
        return self.status(name)

    def edit(self, name="smollm", **spec):
        self.patch(f"inferencepools/{name}", {"spec": spec})
        return self.status(name)

    def status(self, name="smollm"):
        def current():
            found = self.get(f"inferencepools/{name}")
            return found["status"]["observedGeneration"] == found["metadata"]["generation"] and found["status"]

        return eventually(current)

    def expect(self, kind, status, reason, name="smollm", seconds=30):
        """Wait for the condition, and return its message."""

        def message():
            found = next(each for each in self.status(name)["conditions"] if each["type"] == kind)
            assert (found["status"], found["reason"]) == (status, reason)
            return found["message"]

        return eventually(message, seconds)

    def events(self):
        """The reasons of those about pools."""
        return [each["reason"] for each in self.all("events").values() if each["involvedObject"]["kind"] == KIND]

    def revisions(self):
        """Of each worker Deployment."""
        labels = [each["metadata"]["labels"] for each in self.all("deployments").values()]
        return sorted(each["serving.baton.dev/revision"] for each in labels if "serving.baton.dev/revision" in each)

    def start_pods(self, *names):
        """Write what the Deployment controller would once every pod runs."""
        for name in names or self.all("deployments"):
            deployment = self.get(f"deployments/{name}")
            counts = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
            status = dict.fromkeys(counts, deployment["spec"]["replicas"]) | {
                "observedGeneration": deployment["metadata"]["generation"],
                "conditions": [{"type": "Progressing", "status": "True", "reason": "NewReplicaSetAvailable"}],
            }
            self.patch(f"deployments/{name}/status", {"status": status})

    def serving_pool(self, **spec):
        revision = self.create(**spec)["revision"]
        self.start_pods()
        self.expect("Progressing", "False", "Complete")
        return revision

    def add_pod(self, deployment, status, port=8000):
        template = self.get(f"deployments/{deployment}")["spec"]["template"]
        template["spec"]["containers"][0]["ports"][0]["containerPort"] = port
        name = f"{deployment}-{secrets.token_hex(2)}"
        self.call("POST", "pods", json=template | {"metadata": template["metadata"] | {"name": name}})
        self.patch(f"pods/{name}/status", {"status": status})
        return name
