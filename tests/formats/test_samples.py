"""What any release has stored opens whole, under the same names, in today's servers."""

import json
import shutil

import pytest

from baton.api.sglang.session_history import SESSION_VERSION
from baton.protocol.job import JOB_VERSION
from baton.store.kv.chunks import CHUNK_VERSION
from baton.store.weights.pushed import PUSH_VERSION
from baton_router.shared_queue.redis_queue import QUEUE_VERSION
from benchmarks.harness.redis_server import LocalRedis
from tests.formats.record import GREEDY, KEY, SAMPLES, start_router, turn
from tests.support.engine_faults import loading_pays
from tests.support.lab import Lab
from tests.support.pool import eventually, tokens_in
from tests.support.queue_client import RetryingClient
from tests.support.tools import tool


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda sample: sample.name)
def test_a_sample_opens(sample, tmp_path):
    facts = json.loads((sample / "facts.json").read_text())
    shutil.copy(sample / "redis.aof", tmp_path / "appendonly.aof")
    with (
        LocalRedis(tool("redis-server"), tmp_path, appendonly="yes") as redis,
        Lab(f"{redis.url}/sample", None, tmp_path) as lab,
    ):
        tiers = {
            "disk": {"kv_disk_size": "1Mi", "kv_disk_path": shutil.copytree(sample / "kv", tmp_path / "kv")},
            "redis": {"kv_shared": True, "redis_url": redis.url},
        }
        for tier, settings in tiers.items():
            worker = lab.server("decode", dtype="float32", prepare=loading_pays, **settings)
            assert worker.complete(facts["cached"]["prompt"], 8) == facts["cached"]["answer"]
            eventually(lambda: worker.hits(tier) == 128)  # noqa: B023

        router, queued = start_router(lab, worker, redis), facts["queued"]
        asker = RetryingClient(queued["body"], key=KEY, request_id="sample")
        asker.headers["X-Request-Id"] = asker.headers.pop("Idempotency-Key")  # as a client of that release asks
        asker.ids.append(str(queued["heard"]))
        rest = "".join(chunk["text"] for chunk in asker.open(router, again=True).read().chunks)
        assert tokens_in(rest) == queued["answer"][queued["heard"] :]
        assert router.metric("baton_shared_queue_taken_over_total") == 1
        assert turn(router, facts["session"]["turn"]) == facts["session"]["answer"]


def test_each_format_has_a_sample_of_its_present_version():
    stored = b"".join(file.read_bytes() for file in SAMPLES.glob("*/redis.aof"))
    marks = [
        f'"baton-kv", "version": {CHUNK_VERSION},',
        f'"version":{PUSH_VERSION},"push"',
        f'"version":{SESSION_VERSION},"tokenizer"',
        f'"version":{JOB_VERSION}}}',
        f":queue:{QUEUE_VERSION}:answer:",
    ]
    assert [mark for mark in marks if mark.encode() not in stored] == []


@pytest.mark.slow
def test_what_was_stored_under_a_key_and_another_credential_opens(numbered_model, redis, tmp_path):
    """Release 0.1.0 named both by all that a request carried, as a router with no keys still does."""
    sent = {"Authorization": f"Bearer {KEY}", "x-api-key": "another"}

    def ask(router, path, body, again=False):
        asker = RetryingClient(body, path, request_id="name" if path == "/v1/completions" else None)
        asker.headers |= sent
        assert asker.open(router, again).read().status == 200, asker.reply
        return asker.reply

    with Lab(numbered_model, None, tmp_path) as lab:
        worker = lab.server("decode")
        before, after = start_router(lab, worker, redis, None), start_router(lab, worker, redis)
        ask(before, "/open_session", {"session_id": "s"})
        body = {"input_ids": [5], "sampling_params": GREEDY, "session_params": {"id": "s"}}
        assert [ask(each, "/generate", body)["meta_info"]["prompt_tokens"] for each in (before, after)] == [1, 10]
        unseeded = {"prompt": [5], "max_tokens": 20, "temperature": 5, "ignore_eos": True}
        first = ask(before, "/v1/completions", unseeded)["choices"]
        assert ask(after, "/v1/completions", unseeded, again=True)["choices"] == first
