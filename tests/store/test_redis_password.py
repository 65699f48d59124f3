"""REDIS_PASSWORD goes only to a Redis that the pool's own settings name."""

import pytest

from baton.store.redis import RedisServer
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.pushed import ModelPusher
from baton.store.weights.source import open_checkpoint
from baton.utils.errors import BatonError
from tests.support.folders import model_files, write_folder
from tests.support.pool import ADMIN_KEY, Server, fetch

PASSWORD = "the-pools-password"


def push(folder, url):
    ModelPusher(url).run(read_checkpoint(folder), lambda _: None, lambda _: None)


def logins(redis):
    counts = redis.client.info("commandstats").get("cmdstat_auth", {})
    return counts.get("calls", 0) + counts.get("rejected_calls", 0)


@pytest.mark.parametrize(
    ("named", "sent"),
    [
        ([], False),
        (["rediss://other:6379", "rediss://host:6380/a", "/folder", "owner/name"], False),
        (["redis://host"], False),
        (["rediss://HOST:6379/2"], True),
        (["owner/name", "rediss://host/3/earlier"], True),
    ],
)
def test_the_host_the_port_and_tls_must_all_be_those_of_a_setting(monkeypatch, named, sent):
    monkeypatch.setenv("REDIS_PASSWORD", PASSWORD)
    assert RedisServer.of_model("rediss://host/model", named)[0].password == (PASSWORD if sent else None)


def test_a_redis_that_asks_in_vain_is_explained(start_redis, tmp_path, monkeypatch):
    monkeypatch.setenv("REDIS_PASSWORD", PASSWORD)
    redis = start_redis(requirepass=PASSWORD)
    push(write_folder(tmp_path, model_files()), url := f"{redis.url}/tiny")
    assert open_checkpoint(url, own_urls=[redis.url]).tensors
    with pytest.raises(BatonError, match=r"asks for a password.*only to the Redis of model\.source or redis\.url"):
        open_checkpoint(url)


@pytest.mark.slow
def test_a_weight_update_sends_the_password_to_no_other_redis(start_redis, numbered_model, tmp_path, monkeypatch):
    ours, other = start_redis(requirepass=PASSWORD), start_redis()
    push(numbered_model, f"{other.url}/step")
    monkeypatch.setenv("REDIS_PASSWORD", PASSWORD)
    for name in ("first", "step"):
        push(numbered_model, f"{ours.url}/{name}")
    with Server("serve", tmp_path, forked=True, model=f"{ours.url}/first", tensor_parallel=2) as server:
        server.wait_until_ready()
        for redis in (other, ours):
            before = redis.client.info("stats")["total_net_output_bytes"]
            replies = [
                fetch(f"{server.url}/admin/{path}", body, ADMIN_KEY)
                for path, body in [
                    ("release_memory", {}),
                    ("update_weights", {"source": f"{redis.url}/step"}),
                    ("resume_memory", {}),
                ]
            ]
            assert logins(other) == 0
            assert [status for status, _ in replies] == [200] * 3, replies
            read = redis.client.info("stats")["total_net_output_bytes"] - before
            assert read > (numbered_model / "model.safetensors").stat().st_size
