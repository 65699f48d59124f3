"""Every tier and the shared queue on real pods, with the Redis that the operator starts."""

import json
import os

import pytest
import yaml

from tests.e2e.pool import Pool
from tests.support.tools import ROOT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.e2e, pytest.mark.slow, pytest.mark.timeout(1200)]


def test_a_new_pod_finds_a_dead_ones_prompt_in_the_pools_own_redis(tools, namespace, tmp_path):
    pool, example = Pool(tools, namespace, tmp_path), yaml.safe_load((ROOT / "examples/cached.yaml").read_text())
    model = example["spec"]["model"]
    model["source"] = os.environ.get("E2E_MODEL", model["source"])
    example["spec"]["prefill"] = {"replicas": 0}
    pool.kubectl("apply", "-f", "-", stdin=json.dumps(example))
    pool.expect("Ready", "Serving")
    eventually(lambda: pool.metric("router", "baton_shared_queue_up") == 2, 120, 1)

    def ask():
        with pool.client() as client:
            prompt = "The sky is blue. " * 80 + "The sky is"
            reply = client.completions.create(model=model["source"], prompt=prompt, max_tokens=1, temperature=0)
        return reply.choices[0].text, reply.usage.prompt_tokens_details.cached_tokens

    assert ask() == (" blue", 0)
    for tier in ("host", "disk", "redis"):
        eventually(lambda tier=tier: pool.metric("decode", "baton_tier_bytes", tier=tier) > 8e6, interval=1)
    pool.kubectl("delete", "pod", *pool.pods("decode"))
    pool.kubectl("rollout", "status", "deployment", "-l", "serving.baton.dev/role=decode", "--timeout=5m")
    assert ask() == (" blue", 384)
    eventually(lambda: pool.metric("decode", "baton_tier_hit_tokens_total", tier="redis") == 384, interval=1)
    assert pool.metric("router", "baton_shared_queue_taken_total") == 2

    pool.edit(kvCache={"shared": False}, routing={"sharedQueue": False})
    eventually(lambda: not pool.pods("redis"), 60, 1)
