import contextlib
import json
import os
import secrets

import pytest

from benchmarks.control_plane import CHART
from tests.e2e.guard import refusal
from tests.e2e.pool import IMAGE, RELEASE
from tests.support.apiserver import Refused, Tools


@pytest.fixture
def tools(tmp_path):
    if reason := refusal(os.environ, tmp_path):
        pytest.fail(reason, pytrace=False)
    return Tools(os.environ["KUBECONFIG"], tmp_path)


@pytest.fixture
def namespace(tools):
    """A new namespace in a cluster that has the chart. It is installed here unless `make kind` has done so."""
    name = f"baton-e2e-{secrets.token_hex(3)}"
    with contextlib.ExitStack() as cleanup:
        tools.kubectl("create", "-f", "-", stdin=json.dumps(restricted(name)))
        cleanup.callback(tools.kubectl, "delete", "namespace", name, "--wait=false")
        if not tools.kubectl("get", "deployments", "-A", "-l", "app.kubernetes.io/name=baton-operator", "-o", "name"):
            repository, _, tag = IMAGE.rpartition(":")
            tools.kubectl("apply", "-f", "-", stdin=json.dumps(restricted("baton-system")))
            values = f"image.repository={repository},image.tag={tag}"
            values += f",redisImage={redis}" if (redis := os.environ.get("E2E_REDIS_IMAGE")) else ""
            tools.helm("install", *RELEASE, CHART, "--set-string", values)
            cleanup.callback(tools.helm, "uninstall", *RELEASE)
            cleanup.callback(show, tools, "logs", "deployment/baton-operator", "--namespace", "baton-system")
            tools.kubectl("rollout", "status", "deployment/baton-operator", "--namespace=baton-system", "--timeout=3m")
        cleanup.callback(show, tools, "logs", "-n", name, "-l", "serving.baton.dev/pool", "--prefix", "--tail=40")
        cleanup.callback(show, tools, "get", "bpool,pods", "-n", name, "-o", "wide")
        yield name


def restricted(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def show(tools, *command):
    """pytest prints this if the test failed."""
    with contextlib.suppress(Refused):
        print(tools.kubectl(*command))
