"""The real model on real pods, sized by its load."""

import os
import time

import pytest

from benchmarks.harness.control_plane import CHART
from tests.e2e.pool import RELEASE, Pool
from tests.support import SMOLLM
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1800)]

PATIENCE = 20
ROLES = ("prefill", "decode")


def test_the_right_role_grows_then_nothing_moves_then_the_pool_sleeps_and_wakes(tools, namespace, tmp_path):
    def counts(field):
        status = pool.get("bpool/smollm")["status"]
        return [status[role][field] for role in ROLES]

    def reaches(wanted):
        eventually(lambda: counts("desired") == counts("ready") == wanted, 300, 1)

    def scalings():
        return [each["message"] for each in pool.get("events", "--field-selector=reason=Scaled")["items"]]

    tools.helm("upgrade", *RELEASE, CHART, "--reuse-values", "--set", f"scaleDownSeconds={PATIENCE}", "--wait")
    pool = Pool(tools, namespace, tmp_path)
    resources = {"requests": {"cpu": "50m"}, "limits": {"cpu": 1}}
    workers = {"replicas": 0, "maxReplicas": 2, "resources": resources, "engine": {"kvCacheTokens": 3072}}
    model = {"source": os.environ.get("E2E_MODEL", SMOLLM), "name": "model"}
    routing = {"disaggregate": "always", "queueTimeoutSeconds": 120}
    pool.apply(model=model, prefill=workers, decode=workers, routing=routing, targets={"firstTokenMs": 1000})
    pool.expect("Ready", "Serving")

    with pool.load([40], max_tokens=4, clients=1, pause=3):
        with pool.load([600], max_tokens=1, clients=4):
            reaches([2, 1])
        assert scalings() == ["prefill goes from 1 to 2"]
        reaches([1, 1])
        with pool.load([8], max_tokens=300, clients=20):
            eventually(lambda: counts("desired")[1] == counts("ready")[1] == 2, 300, 1)
        assert "decode goes from 1 to 2" in scalings() and scalings().count("prefill goes from 1 to 2") == 1
        reaches([1, 1])
        settled = scalings()
        time.sleep(3 * PATIENCE)
        assert scalings() == settled

    assert pool.expect("Ready", "Asleep")["status"] == "True"
    eventually(lambda: not any(map(pool.pods, ROLES)), 60, 1)
    with pool.load([40], max_tokens=4, clients=1) as outcomes:
        eventually(outcomes, 300, 1)
    reaches([1, 1])
    assert pool.get("bpool/smollm")["metadata"]["generation"] == 1
    tools.helm("rollback", *RELEASE)


def test_a_colocated_pool_grows_under_a_queue_of_long_prompts(tools, namespace, tmp_path):
    pool = Pool(tools, namespace, tmp_path)
    resources = {"requests": {"cpu": "50m"}, "limits": {"cpu": 1}}
    decode = {"maxReplicas": 2, "resources": resources, "engine": {"kvCacheTokens": 8192}}
    model = {"source": os.environ.get("E2E_MODEL", SMOLLM), "name": "model"}
    pool.apply(model=model, prefill={"replicas": 0}, decode=decode)
    pool.expect("Ready", "Serving")
    with pool.load([1500], max_tokens=1, clients=2000, must_succeed=False):
        eventually(lambda: len(pool.pods("decode")) == 2, 90, 1)
