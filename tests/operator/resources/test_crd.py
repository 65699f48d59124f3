"""The API server and `baton up` must accept and refuse the same manifests."""

import json
import re

import pytest
import yaml

from baton.config.manifest import read_pool
from baton.utils.errors import BatonError
from baton_operator import crd
from benchmarks.harness.control_plane import CHART
from tests.operator.harness import POOL_EXAMPLES, pool, pool_in
from tests.support.apiserver import Refused
from tests.support.tools import ROOT


def test_the_charts_crd_is_current():
    current = (CHART / "templates/crd.yaml").read_text() == crd.chart_template()
    assert current, "Run: python -m baton_operator.crd > charts/baton/templates/crd.yaml"


def test_the_reference_names_every_field():
    def leaves(schema, path):
        for name, field in schema.get("properties", {}).items():
            yield from leaves(field, [*path, name]) if "properties" in field else [".".join([*path, name])]

    spec = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    fields = {re.sub(r"^(prefill|decode|router)\.", "", path) for path in leaves(spec, [])}
    reference = (ROOT / "docs/reference/manifest.md").read_text().partition("### What an edit does")[0]
    assert set(re.findall(r"^\| `([\w.]+)` \|", reference, re.MULTILINE)) == fields


@pytest.mark.parametrize("example", POOL_EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_stored_as_written_and_reads_back(namespace, example, tmp_path):
    manifest = read_pool(example)
    for document in yaml.safe_load_all(example.read_text()):
        if document["kind"] != "HTTPRoute":  # whose CRD this server lacks
            namespace.kubectl("apply", "--validate=strict", "-f", "-", stdin=json.dumps(document))
    written = pool_in(example)
    assert namespace.get(f"inferencepools/{manifest.name}")["spec"] == written["spec"]  # so no default was added
    (saved := tmp_path / "saved.yaml").write_text(namespace.kubectl("get", "bpool", "-o", "yaml"))
    assert read_pool(saved) == manifest


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (pool("a" * 60), "at most 44"),
        (pool("a" * 45), "at most 44"),
        (pool("qwen2.5"), "lower-case letters, digits and hyphens"),
        (pool("7b"), "start with a letter"),
        (pool(model={}), "spec.model.source"),
        (pool(model={"source": ""}), "spec.model.source"),
        (pool(model={"source": "redis://me:secret@cache:6379/model"}), "no credentials"),
        (pool(model={"source": "org/model", "dtype": "int4"}), "spec.model.dtype"),
        (pool(model={"source": "org/model", "implementation": "vllm"}), "spec.model.implementation"),
        (pool(decode={"replicas": -1}), "spec.decode.replicas"),
        (pool(decode={"replicas": "2"}), "spec.decode.replicas"),
        (pool(decode={"replica": 2}), "spec.decode.replica"),
        (pool(router={"apiKeySecretName": ""}), "spec.router.apiKeySecretName"),
        (pool(router={"apiKeySecretName": "../keys"}), "the name of a Secret"),
        (pool(decode={"replicas": 3, "maxReplicas": 2}), "maxReplicas must be at least replicas"),
        (pool(prefill={"replicas": 3, "maxReplicas": 2}), "maxReplicas must be at least replicas"),
        (pool(prefill={"replicas": 0, "maxReplicas": 0}), "spec.prefill.maxReplicas"),
        (pool(router={"maxReplicas": 2}), "spec.router.maxReplicas"),
        (pool(rollout={"maxSurge": -1}), "spec.rollout.maxSurge"),
        (pool(rollout={"maxSurge": "25%"}), "spec.rollout.maxSurge"),
        (pool(transfer={"transport": "roce"}), "spec.transfer.transport"),
        (pool(kvCache={"pageSize": 24}), "spec.kvCache.pageSize"),
    ],
)
def test_both_refuse_a_bad_pool_by_name(namespace, tmp_path, document, named):
    (path := tmp_path / "pool.yaml").write_text(json.dumps(document))
    with pytest.raises(Refused, match=named):
        namespace.call("POST", "inferencepools", json=document, params={"fieldValidation": "Strict"})
    with pytest.raises(BatonError, match=named):
        read_pool(path)
