"""The manual's commands and programs, run as they are printed, against real pools and a real API server."""

import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from benchmarks.harness.control_plane import free_ports
from tests.docs.manual import PAGES, blocks, commands
from tests.docs.terminal import terminal
from tests.support.apiserver import api_server
from tests.support.tools import ROOT, tool
from tests.support.up import baton_up
from tests.support.vision import picture
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

NOT_RUN = {
    r"make (run|test)\b": "tests/cli/test_up.py runs the first, and this may be the second",
    r"docker ": "it needs Docker and a registry",
    r"kubectl (wait|port-forward) ": "it needs pods, which tests/e2e has",
    r"python -m benchmarks\.simulation +#": "it takes many minutes",
}
ON_A_CLUSTER = ["docs/guide/deploy.md", "docs/guide/operate.md"]
# What each of the other pages must print.
PRINTED = {
    "docs/guide/start.md": r'"object":"chat.completion"(?s:.*)Loaded HuggingFaceTB',
    "docs/guide/tune.md": r"Colocated wins(?s:.*)Wrote plan/pool.yaml",
    "docs/internals/testing.md": r"prefill0\.\d",
    "docs/reference/api/admin.md": r'"released":\["\w+","\w+"\](?s:.*)"released":\[\]',
    "docs/reference/api/agents.md": r"\w.*\n(?s:.*)\w",
    "docs/reference/api/embeddings.md": r'"embedding":\[',
    # a log line, and the reply
    "docs/reference/api/images.md": r"(?s)(?=.*bytes over \w+).*KV crosses by.*\n[^|\n]*\w[^|\n]*\n",
    "docs/reference/api/sglang.md": r'"prompt_tokens":5,(?s:.*)"prompt_tokens":\d\d(?s:.*)ready',
    "docs/reference/api/tools.md": r"name='.*' population=\d+",
    "docs/reference/check.md": r"Baton can load HuggingFaceTB(?s:.*)KV for a token +22.5 KiB",
    "docs/reference/observability.md": r"Loaded HuggingFaceTB",
    "docs/reference/redis.md": r"Loaded smollm",
}


def runnable(page):
    for language, text in blocks(page, "sh", "python"):
        if language == "sh":
            text = "\n".join(line for line in commands(text) if not any(re.match(each, line) for each in NOT_RUN))
        if text:
            yield language, text


def with_checkout(folder):
    for name in "charts", "examples", "benchmarks":
        (folder / name).symlink_to(ROOT / name)
    return folder


@pytest.fixture(scope="module")
def default_pool(smollm, tmp_path_factory):
    with baton_up(tmp_path_factory.mktemp("up")) as up:
        up.curl()
        yield urlsplit(up.url).port


def test_every_page_with_commands_is_run():
    assert {page for page in PAGES if any(runnable(page))} == {*PRINTED, *ON_A_CLUSTER}


@pytest.mark.parametrize("page", PRINTED)
def test_a_page_on_a_laptop(page, default_pool, redis, smollm, tmp_path):
    picture(96, 64).save(tmp_path / "photo.jpg")
    with terminal(with_checkout(tmp_path), {8000: default_pool, 6379: redis.port, 4318: free_ports(1)[0]}) as shell:
        pasted = [(language, text.replace("/checkpoints/step-2", str(smollm))) for language, text in runnable(page)]
        for block in pasted:
            shell.paste(*block)
        eventually(lambda: re.search(PRINTED[page], shell.printed()))  # A server's log may lag behind its reply.


@pytest.fixture
def cluster(tmp_path):
    """A terminal on an empty API server."""
    with api_server(tmp_path) as server:
        path = os.pathsep.join([*(str(Path(tool(name)).parent) for name in ("kubectl", "helm")), os.environ["PATH"]])
        with terminal(with_checkout(tmp_path), {}, server.tools.environment | {"PATH": path}) as shell:
            yield shell


def test_from_install_to_upgrade(cluster, tmp_path):
    _prepare(ON_A_CLUSTER[0], cluster, tmp_path)
    printed = "".join(cluster.paste(*block) for page in ON_A_CLUSTER for block in runnable(page))
    assert re.search(r"^smollm ", printed, re.MULTILINE) and re.search(r"^llama ", printed, re.MULTILINE)
    assert "apiKeySecretName: smollm-keys" in cluster.paste("sh", "kubectl get bpool/smollm -o yaml")
    assert json.loads((tmp_path / "baton.json").read_text())["panels"]
    assert "REVISION: 3" in printed


def _prepare(page, cluster, folder):
    """The page's values, and the namespace and CRDs of the Prometheus Operator, which it takes to be installed."""
    cluster.paste("sh", "kubectl create namespace monitoring")
    (folder / "values.yaml").write_text(blocks(page, "yaml")[0][1])
    (folder / "crds.yaml").write_text(yaml.safe_dump_all(map(_any_object_of, ["PodMonitor", "PrometheusRule"])))
    cluster.paste("sh", "kubectl apply -f crds.yaml\nkubectl wait crd --all --for condition=Established")


def _any_object_of(kind):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
