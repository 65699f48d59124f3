"""`python -m tests.formats.record NAME` keeps a sample of all that today's code stores. Samples are never edited.

Each is a folder: `redis.aof` has a pushed model, KV, a session and a half-answered request, as Redis commands. `kv` is
a disk tier, and `facts.json` says what was asked and answered.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.pushed import ModelPusher
from benchmarks.harness.redis_server import LocalRedis
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.lab import Lab
from tests.support.pool import eventually, fetch, prompt, with_numbered_tokens
from tests.support.queue_client import RetryingClient
from tests.support.tools import tool

SAMPLES = Path(__file__).with_name("samples")
KEY = "sample-key"
SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8}
GREEDY = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}


def turn(router, tokens):
    body = {"input_ids": tokens, "sampling_params": GREEDY, "session_params": {"id": "sample"}}
    status, text = fetch(router.url + "/generate", body, KEY)
    assert status == 200, text
    return json.loads(text)["output_ids"]


def start_router(lab, worker, redis, key=KEY):
    router = lab.server("router", decode=worker.url, redis_url=redis.url, shared_queue=True, api_keys=key)
    eventually(lambda: router.metric("baton_shared_queue_up"))
    return router


def record(sample, folder):
    weights = tiny_checkpoint(folder / "weights", dtype="float16", **SMALLEST)
    (folder / "model").mkdir()
    model = with_numbered_tokens(weights, folder / "model")
    options = {"appendonly": "yes", "aof_use_rdb_preamble": "no"}  # commands, which any release of Redis reads
    with LocalRedis(tool("redis-server"), folder, **options) as redis, Lab(f"{redis.url}/sample", None, folder) as lab:
        ModelPusher(lab.model).run(read_checkpoint(model), lambda _: None, lambda _: None)
        tiers = {"kv_disk_size": "1Mi", "kv_disk_path": sample / "kv", "kv_shared": True, "redis_url": redis.url}
        worker = lab.server("decode", dtype="float32", prepare=(brake := lab.brake()), **tiers)
        router = start_router(lab, worker, redis)

        cached = prompt(140, 0)
        worker.complete(cached, 1)
        eventually(lambda: all(worker.metric("baton_tier_bytes", tier=tier) for tier in ("disk", "redis")))
        assert fetch(router.url + "/open_session", {"session_id": "sample"}, KEY)[0] == 200
        history = prompt(10, 1) + turn(router, prompt(10, 1))
        with brake.applied(0.2):
            asker = RetryingClient.completing(prompt(10, 2), 40, KEY, "sample").open(router).read(3)
            router.stop()
        worker.stop()

        redis.client.delete(*redis.client.keys("*:queue:*:router:*"), *redis.client.keys("*:bell:*"))
        for key in redis.client.keys("*"):
            redis.client.persist(key)
        redis.client.bgrewriteaof()
        eventually(lambda: redis.client.info("persistence")["aof_base_size"])
        shutil.copy(next(folder.glob("appendonlydir/*.base.aof")), sample / "redis.aof")
    for lock in sample.glob("kv/*/*/lock"):
        lock.unlink()
    facts = {
        "cached": {"prompt": cached, "answer": reference_tokens(weights, cached, 8)},
        "session": {"turn": [5], "answer": reference_tokens(weights, [*history, 5], 8)},
        "queued": {"body": asker.body, "heard": 3, "answer": reference_tokens(weights, asker.body["prompt"], 40)},
    }
    (sample / "facts.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    (SAMPLES / sys.argv[1]).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        record(SAMPLES / sys.argv[1], Path(scratch))
