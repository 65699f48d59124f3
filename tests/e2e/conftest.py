import contextlib
import json
import os
import secrets
import subprocess

import pytest

from benchmarks.harness.control_plane import CHART
from tests.e2e.guard import refusal
from tests.e2e.pool import IMAGE, RELEASE, install
from tests.e2e.tiny import make_models, make_references, pool_with
from tests.support.apiserver import Refused, Tools


@pytest.fixture
def tools(tmp_path):
    if reason := refusal(os.environ, tmp_path):
        pytest.fail(reason, pytrace=False)
    return Tools(os.environ["KUBECONFIG"], tmp_path)


@pytest.fixture
def bare_namespace(tools):
    name = f"baton-e2e-{secrets.token_hex(3)}"
    tools.kubectl("create", "-f", "-", stdin=json.dumps(restricted(name)))
    tools.kubectl("apply", "-f", "-", stdin=json.dumps(restricted("baton-system")))
    yield name
    show(tools, "get", "bpool,pods", "-n", name, "-o", "wide")
    show(tools, "logs", "-n", name, "-l", "serving.baton.dev/pool", "--prefix", "--tail=40")
    tools.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def namespace(tools, bare_namespace):
    """A new namespace in a cluster that has the chart. It is installed here unless `make kind` has done so."""
    with contextlib.ExitStack() as cleanup:
        if not has_release(tools):
            cleanup.callback(uninstall, tools)
            install(tools, CHART, IMAGE)
        yield bare_namespace


@pytest.fixture
def unserved_namespace(tools, bare_namespace, tmp_path):
    """For a test that installs the release itself. One that `make kind` has installed is put back afterwards."""
    with contextlib.ExitStack() as cleanup:
        if has_release(tools):
            (values := tmp_path / "values.yaml").write_text(tools.helm("get", "values", *RELEASE, "-o", "yaml"))
            cleanup.callback(tools.helm, "install", *RELEASE, CHART, "--values", values, "--wait")
            uninstall(tools)
        cleanup.callback(uninstall, tools)
        yield bare_namespace


@pytest.fixture
def next_image():
    """Another name for the image, which is enough to replace every pod."""
    if not (name := os.environ.get("E2E_NEXT_IMAGE")):
        subprocess.run(["ctr", "-n", "k8s.io", "images", "tag", "--force", IMAGE, name := f"{IMAGE}-next"], check=True)
    return name


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return make_models(tmp_path_factory)


@pytest.fixture(scope="session")
def references(models, tmp_path_factory):
    return make_references(models, tmp_path_factory)


@pytest.fixture
def pool(tools, namespace, tmp_path, models):
    return pool_with(models, tools, namespace, tmp_path)


def has_release(tools):
    return tools.kubectl("get", "deployments", "-A", "-l", "app.kubernetes.io/name=baton-operator", "-o", "name")


def uninstall(tools):
    show(tools, "logs", "deployment/baton-operator", "--namespace", "baton-system")
    tools.helm("uninstall", *RELEASE, "--ignore-not-found")


def restricted(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def show(tools, *command):
    """pytest prints this if the test failed."""
    with contextlib.suppress(Refused):
        print(tools.kubectl(*command))
