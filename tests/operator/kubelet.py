"""Real controllers around the API server, and a stand-in for the kubelet. No container runs."""

import contextlib
import threading
from collections import Counter

from baton_operator.resources.objects import condition
from benchmarks.harness.control_plane import running
from tests.support.apiserver import Refused
from tests.support.tools import tool

_CONTROLLERS = "deployment,replicaset,garbagecollector,resourcequota,namespace,disruption"
# Long ago, so that no test waits out `minReadySeconds`.
_READY = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}


def controllers_of(server):
    command = [tool("kube-controller-manager"), f"--kubeconfig={server.admin_kubeconfig}", "--secure-port=0"]
    options = ["--leader-elect=false", f"--controllers={_CONTROLLERS}", "--kube-api-qps=200", "--kube-api-burst=200"]
    return running([*command, *options], server.folder / "controllers.log")


def label(pod, name):
    return pod["metadata"]["labels"].get(f"serving.baton.dev/{name}")


def is_serving(pod):
    return condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


class Kubelet:
    """Pods for which `starts` holds become ready, and those for which `stops` holds end when they are told to."""

    def __init__(self, namespace):
        self.starts = self.stops = lambda pod: True
        self.history = []  # at each look: the pods that exist and those that serve, by role
        self._namespace, self._done = namespace, threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _run(self):
        while not self._done.wait(0.1):
            with contextlib.suppress(Refused, OSError):
                pods = list(self._namespace.all("pods").values())
                self.history.append(
                    [Counter(label(pod, "role") for pod in some) for some in (pods, filter(is_serving, pods))]
                )
                for pod in pods:
                    self._tend(pod, f"pods/{pod['metadata']['name']}")

    def _tend(self, pod, path):
        if "deletionTimestamp" in pod["metadata"]:
            if self.stops(pod):
                self._namespace.call("DELETE", path, params={"gracePeriodSeconds": 0})
        elif "nodeName" not in pod["spec"]:
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"name": "node"}}
            self._namespace.call("POST", f"{path}/binding", json=binding)
        elif not is_serving(pod) and "readinessGates" not in pod["spec"] and self.starts(pod):
            self._namespace.patch(f"{path}/status", {"status": {"phase": "Running", "conditions": [_READY]}})
