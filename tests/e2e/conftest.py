import contextlib
import os
import secrets

import pytest

from tests.e2e.guard import refusal
from tests.support.apiserver import CHART, Refused, Tools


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
        tools.kubectl("create", "namespace", name)
        cleanup.callback(tools.kubectl, "delete", "namespace", name, "--wait=false")
        tools.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        if not tools.kubectl("get", "deployments", "-A", "-l", "app.kubernetes.io/name=baton-operator", "-o", "name"):
            repository, _, tag = os.environ.get("E2E_IMAGE", "localhost/baton:dev").rpartition(":")
            release = ["baton", "--namespace", "baton-system"]
            values = f"image.repository={repository},image.tag={tag}"
            tools.helm("install", *release, CHART, "--create-namespace", "--set-string", values)
            cleanup.callback(tools.helm, "uninstall", *release)
            cleanup.callback(show, tools, "logs", "deployment/baton-operator", "--namespace", "baton-system")
            tools.kubectl("rollout", "status", "deployment/baton-operator", "--namespace=baton-system", "--timeout=3m")
        cleanup.callback(show, tools, "logs", "-n", name, "-l", "serving.baton.dev/pool", "--prefix", "--tail=40")
        cleanup.callback(show, tools, "get", "bpool,pods", "-n", name, "-o", "wide")
        yield name


def show(tools, *command):
    """pytest prints this if the test failed."""
    with contextlib.suppress(Refused):
        print(tools.kubectl(*command))
