"""`baton push`, and models that come from Redis."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from baton.kernels.torch_backend import TorchKernels
from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.store.redis import RedisServer
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.pushed import ABANDONED_SECONDS, ModelPusher, PushedModel
from baton.store.weights.source import open_checkpoint
from baton.utils.errors import BatonError
from benchmarks.harness.control_plane import free_ports
from tests.support import SMOLLM
from tests.support.checkpoints import tiny_checkpoint
from tests.support.pool import Server, fetch
from tests.support.tools import tool
from tests.support.up import BATON


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The embedding of each is over a megabyte."""
    return [tiny_checkpoint(tmp_path_factory.mktemp("model"), seed=seed, vocab_size=3000) for seed in (0, 1)]


def push(folder, url, advance=lambda _: None):
    ModelPusher(url).run(read_checkpoint(folder), lambda _: None, advance)


def assert_equal(url, folder):
    ours, theirs = open_checkpoint(url, own_urls=[url]), read_checkpoint(folder)
    assert (ours.fingerprint(), ours.files, ours.end_tokens) == (theirs.fingerprint(), theirs.files, theirs.end_tokens)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    assert {name: each.fetch() for name, each in ours.tensors.items()} == {
        k: v.numpy().tobytes() for k, v in tensors.items()
    }


def test_a_push_passes_the_least_size_limit_and_is_made_of_safetensors_files(start_redis, models):
    redis = start_redis(proto_max_bulk_len="1mb")
    push(models[0], url := f"{redis.url}/tiny")
    assert_equal(url, models[0])
    (key,) = redis.client.keys("baton:model:tiny:*")
    blob, parts = open_checkpoint(url).tensors["lm_head.weight"].digest, redis.client.hgetall(key)
    file = b"".join(parts[f"{blob}/{number}".encode()][8:] for number in range(2))
    expected = safetensors.torch.load_file(models[0] / "model.safetensors")["lm_head.weight"]
    assert torch.equal(safetensors.torch.load(file)["tensor"], expected) and redis.client.ttl(key) == -1
    assert open_checkpoint(url, overrides={"rope_theta": 5}).fingerprint() != open_checkpoint(url).fingerprint()

    before = redis.client.info("stats")["total_net_output_bytes"]
    assert PushedModel(url).read(blob, 1_100_000, 1_100_100) == file[1_100_000:1_100_100]
    assert redis.client.info("stats")["total_net_output_bytes"] - before < len(file) / 2, "a range reads only its parts"


def test_equal_matrices_are_stored_and_held_once(redis, models, tmp_path):
    for path in models[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = safetensors.torch.load_file(models[0] / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    for folder, tied in [(tmp_path, True), (models[0], False)]:
        push(folder, f"{redis.url}/m{tied}")
        checkpoint = open_checkpoint(f"{redis.url}/m{tied}")
        model = build_model(checkpoint.config).load_weights(
            checkpoint, TorchKernels(torch.device("cpu"), torch.float32), torch.float32, 8
        )
        assert (model.lm_head.kernel is model.embed_tokens.kernel) == tied
    sizes = [redis.client.hlen(*redis.client.keys(f"baton:model:m{tied}:*")) for tied in (True, False)]
    assert sizes[0] == sizes[1] - 2


def test_a_push_shows_only_when_complete_and_one_that_breaks_off_harms_nothing(redis, models):
    url, seen = f"{redis.url}/tiny", []

    def look_and_then(interrupt):
        def advance(size):
            seen.append(open_checkpoint(url).fingerprint())
            if len(seen) % 20 == 0:
                (draft,) = set(redis.client.keys()) - keys
                assert 0 < redis.client.ttl(draft) <= ABANDONED_SECONDS, "a killed push must go by itself"
                interrupt(draft)

        return advance

    def press_ctrl_c(_):
        raise KeyboardInterrupt

    push(models[0], url)
    keys, loading = set(redis.client.keys()), open_checkpoint(url)
    with pytest.raises(KeyboardInterrupt):
        push(models[1], url, look_and_then(press_ctrl_c))
    assert set(redis.client.keys()) == keys
    with pytest.raises(BatonError, match="lost parts"):
        push(models[1], url, look_and_then(lambda draft: redis.client.hdel(draft, redis.client.hkeys(draft)[0])))
    assert set(seen) == {loading.fingerprint()} and set(redis.client.keys()) == keys
    assert_equal(url, models[0])

    push(models[1], url)
    assert_equal(url, models[1])
    assert loading.tensors["lm_head.weight"].fetch(), "a worker that had begun to load the old push can finish"
    assert sorted(redis.client.ttl(key) > 0 for key in redis.client.keys("*")) == [False, False, True]


def test_a_redis_that_is_too_small_says_so_and_is_left_empty(start_redis, models):
    redis = start_redis(maxmemory="4mb", maxmemory_policy="noeviction")
    with pytest.raises(BatonError, match="is full: raise its maxmemory"):
        push(models[0], f"{redis.url}/tiny")
    assert not redis.client.keys()


@pytest.mark.parametrize("damage", [lambda value: value[:-1], lambda value: value[:99] + b"x" + value[100:], None])
def test_damage_is_named(redis, models, damage):
    push(models[0], url := f"{redis.url}/tiny")
    tensor, (key,) = open_checkpoint(url).tensors["lm_head.weight"], redis.client.keys("baton:model:tiny:*")
    field = f"{tensor.digest}/1"
    redis.client.hset(key, field, damage(redis.client.hget(key, field))) if damage else redis.client.hdel(key, field)
    with pytest.raises(BatonError, match="is damaged"):
        tensor.fetch()
    redis.client.set("baton:model:tiny", '{"version": 2}')
    with pytest.raises(BatonError, match="in format 2"):
        open_checkpoint(url)


def test_passwords_database_numbers_and_tls(start_redis, models, tmp_path, monkeypatch):
    key, certificate, (port,) = tmp_path / "key", tmp_path / "certificate", free_ports(1)
    options = ["-newkey", "rsa:2048", "-nodes", "-subj", "/CN=redis", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([tool("openssl"), "req", "-x509", *options, "-keyout", key, "-out", certificate], check=True)
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    redis, url = start_redis(requirepass="p@ss/MARK", **tls), f"rediss://127.0.0.1:{port}/3/tiny"

    def refusal(url):
        with pytest.raises(BatonError) as caught:
            open_checkpoint(url, own_urls=[url])
        assert "MARK" not in str(caught.value)
        return str(caught.value)

    assert "certificate verify failed" in refusal(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert "asks for a password" in refusal(url)
    monkeypatch.setenv("REDIS_PASSWORD", "wrong MARK")
    assert "refuses the password" in refusal(url)
    push(models[0], url.replace("//", "//:p%40ss%2FMARK@"))
    monkeypatch.setenv("REDIS_PASSWORD", "p@ss/MARK\r\n")
    assert_equal(url, models[0])
    assert "There is no model at" in refusal(f"{redis.url}/tiny") and list(redis.client.info("keyspace")) == ["db3"]

    async def stored_names():
        async with RedisServer.of_pool(url.removesuffix("/tiny")).connect_async(10) as client:
            return await client.keys("baton:model:tiny")

    assert asyncio.run(stored_names()) == [b"baton:model:tiny"]


@pytest.mark.parametrize(
    "url",
    [
        "redis://h",
        "redis://h/3",
        "redis://h/3/",
        "redis://h/a/b",
        "redis://h:x/a",
        "redis:///a",
        "redis://h/a:b",
        "http://h/a",
        "redis://:MARK@h/a?x=1",
        "redis://[::1/a",
        "redis://a..b/a",
        "redis://h:99999/a",
    ],
)
def test_a_bad_address_is_explained_without_being_quoted(url):
    with pytest.raises(BatonError, match="is written redis://host:port/name") as caught:
        RedisServer.of_model(url)
    assert "MARK" not in str(caught.value)


def test_addresses():
    assert [
        f"{server}|{name}"
        for server, name in map(RedisServer.of_model, ["redis://[::1]/7b/", "rediss://u:p@h:1/2/a.b"])
    ] == [
        "redis://[::1]:6379|7b",
        "rediss://h:1/2|a.b",
    ]


_PEAK = """
import sys, torch
from baton.kernels.selector import choose_kernels
from baton.kernels.interface import AttentionShape
from baton.models.registry import build_model
from baton.store.weights.source import open_checkpoint

def kilobytes(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])

kernels = choose_kernels("auto", "auto", torch.bfloat16, AttentionShape(9, 3, 64, 16))
checkpoint = open_checkpoint(sys.argv[1])
open("/proc/self/clear_refs", "w").write("5")
before = kilobytes("VmRSS")
model = build_model(checkpoint.config).load_weights(checkpoint, kernels, torch.bfloat16, 64)
print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.slow
def test_the_real_model_from_redis_gives_the_hubs_logits_within_its_own_size_and_one_tensor(redis, smollm, tmp_path):
    url = f"{redis.url}/smollm"
    done = subprocess.run([*BATON, "push", SMOLLM, url], capture_output=True, text=True, check=True)
    assert "100%" in done.stderr and f"source: {url}" in done.stdout
    body = {"prompt": "The capital of France is", "echo": True, "logprobs": 20, "max_tokens": 8, "temperature": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path / "empty"))
        pushed = Server("serve", tmp_path, model=url, model_name="", kv_cache_tokens=256)
    with pushed, Server("serve", tmp_path, model=smollm, kv_cache_tokens=256) as hub:
        ours, theirs = (
            json.loads(fetch(each.wait_until_ready().url + "/v1/completions", body)[1]) for each in (pushed, hub)
        )
    assert ours["choices"] == theirs["choices"] and ours["model"] == "smollm"
    if sys.platform == "linux":
        peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, url]))
        size, largest = os.path.getsize(smollm / "model.safetensors"), 49152 * 576 * 2
        print(
            f"Peak {peak / 1e6:.0f} MB, for a model of {size / 1e6:.0f} MB whose largest tensor has {largest / 1e6:.0f}"
        )
        assert 0.9 * size < peak <= size + largest


def test_only_a_password_that_the_user_wrote_loses_its_line_end(monkeypatch):
    monkeypatch.setenv("REDIS_PASSWORD", "theirs\r\n")
    assert RedisServer.of_pool("redis://127.0.0.1").password == "theirs"
    monkeypatch.setenv("BATON_REDIS_PASSWORD", "token\n")
    assert RedisServer.of_pool("redis://127.0.0.1").password == "token\n"


def test_a_rank_fetches_only_its_rows(redis, tmp_path):
    push(tiny_checkpoint(tmp_path, vocab_size=40_000), url := f"{redis.url}/wide")
    sent, kernels = [], TorchKernels(torch.device("cpu"), torch.float32)
    for group in (TensorParallelGroup(), TensorParallelGroup(3, 4)):
        before = redis.client.info("stats")["total_net_output_bytes"]
        checkpoint = open_checkpoint(url)
        build_model(checkpoint.config, group).load_weights(checkpoint, kernels, torch.float32, 8)
        sent.append(redis.client.info("stats")["total_net_output_bytes"] - before)
    assert sent[1] < 0.4 * sent[0]
