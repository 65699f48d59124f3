"""Chunks on disk and in Redis."""

import os
import random
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from baton.engine.kv_cache.tiers.stored import DiskTier, RedisTier
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.kv.chunks import ChunkFormat, ChunkKey, StoreError
from baton.store.kv.disk_backend import DiskBackend
from baton.store.kv.redis_backend import RedisBackend
from baton.store.redis import RedisServer
from baton.utils.errors import BatonError
from tests.support.waiting import eventually

KV_SPEC = KVCacheSpec(layers=2, kv_heads=4, head_size=2, page_size=64, dtype="bfloat16")
FORMAT = ChunkFormat(KV_SPEC)
KEYS = [ChunkKey(bytes([number]) * 16, 0) for number in range(200)]


def disk(folder, limit, role="decode"):
    return DiskBackend(folder, role, limit, lambda _: None)


def in_redis(redis, limit, pool="pool"):
    return RedisBackend(RedisServer.of_pool(redis.url), pool, limit)


@pytest.fixture(params=["disk", "redis"])
def open_backend(request, tmp_path):
    """With a function that measures what is really stored."""
    if request.param == "disk":
        return lambda limit: (disk(tmp_path, limit), lambda: sum(f.stat().st_size for f in tmp_path.glob("*/*/*")))
    redis = request.getfixturevalue("redis")
    return lambda limit: (in_redis(redis, limit), lambda: sum(map(redis.client.strlen, redis.client.keys("*-0"))))


def blocks_in(value, key=KEYS[0], chunk_format=FORMAT):
    ranges = map(chunk_format.range_of, range(KV_SPEC.layers))
    return [chunk_format.block_in(value[at : at + size], key, layer) for layer, (at, size) in enumerate(ranges)]


BLOCKS = [memoryview(random.Random(layer).randbytes(FORMAT.block_bytes)) for layer in range(2)]
VALUE = FORMAT.encode(KEYS[0], BLOCKS)


@given(st.integers(0, len(VALUE) - 1), st.integers(1, 255))
def test_any_change_or_cut_is_noticed(at, flip):
    assert blocks_in(VALUE) == BLOCKS and len(VALUE) == FORMAT.value_bytes
    assert None in blocks_in(VALUE[:at] + bytes([VALUE[at] ^ flip]) + VALUE[at + 1 :])
    assert None in blocks_in(VALUE[:at])


def test_a_value_opens_under_no_other_key_layer_or_layout():
    other = ChunkFormat(structs.replace(KV_SPEC, order="NHD"))
    assert (
        blocks_in(VALUE, KEYS[1])
        == blocks_in(VALUE, ChunkKey(KEYS[0].block_hash, 1))
        == blocks_in(VALUE, KEYS[0], other)
        == [None] * 2
    )
    assert FORMAT.block_in(VALUE[FORMAT.range_of(1)[0] :], KEYS[0], 2) is None


def test_a_backend_keeps_to_its_limit_and_the_start_of_a_prefix_goes_last(open_backend):
    storage, stored = open_backend(3500)
    for key in [*KEYS[:3], KEYS[2]]:
        storage.put(key, key.block_hash[:1] * 1000)
    assert storage.find(KEYS[:4]) == [True, True, True, False]
    for key in KEYS[3:5]:
        storage.put(key, key.block_hash[:1] * 1000)
    assert storage.read(KEYS[:5], 998, 5) == [b"\0\0", b"", b"", b"\3\3", b"\4\4"]
    storage.discard(KEYS[:2])
    storage.put(KEYS[9], b"x")
    assert storage.size == stored() == 2001


def test_any_tensor_parallel_size_reads_what_another_wrote(redis, tmp_path):
    whole = random.Random(0).randbytes(2 * KV_SPEC.page_bytes)

    def copy(chunk):
        chunk[:] = whole
        return True

    split, size = structs.replace(KV_SPEC, world_size=2), FORMAT.block_bytes
    for kind, storage in [(DiskTier, disk(tmp_path, 10**6)), (RedisTier, in_redis(redis, 10**6))]:
        kind(storage, KV_SPEC).write(b"n" * 16, copy)
        layers = [bytes(block) for (block,) in kind(storage, split).read([b"n" * 16], range(2))]
        assert layers == [whole[: 4 * size], whole[4 * size :]]


def test_living_workers_have_folders_of_their_own_and_a_new_one_inherits(tmp_path):
    if not (child := os.fork()):
        for key in KEYS[:3]:
            disk(tmp_path, 9999).put(key, b"x" * 1000)  # three backends, none of which is closed
        (tmp_path / "v1/decode-0/draft").write_bytes(b"half")
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (theirs := tmp_path / "v1/decode-0/notes.txt").write_text("not ours")
    heirs = [disk(tmp_path, 9999), disk(tmp_path, 9999), disk(tmp_path, 999), disk(tmp_path, 9999, "prefill")]
    assert [[key for key in KEYS if heir.has(key)] for heir in heirs] == [KEYS[:1], KEYS[1:2], [], []]
    assert theirs.exists() and not list(tmp_path.glob("*/*/draft"))


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BatonError, match=r"Cannot keep KV on disk in .*file: Not a directory"):
        disk(tmp_path / "file", 1)


def test_kv_gives_way_to_everything_else_in_a_small_redis(start_redis):
    redis = start_redis(maxmemory="20mb", maxmemory_policy="noeviction")
    storage, other = in_redis(redis, 10**9), in_redis(redis, 10**9, "other")
    other.put(KEYS[0], b"theirs")
    for key in KEYS:
        storage.put(key, bytes(200_000))
    before = storage.size
    assert 8e6 < before < 15e6 and storage.find([KEYS[0], KEYS[-1]]) == [False, True]
    redis.client.set("weights", bytes(3 << 20))
    storage.put(KEYS[0], bytes(200_000))
    assert storage.size < before - 2e6 and redis.client.exists("weights") and other.find(KEYS[:1]) == [True]
    redis.client.config_set("maxmemory", "10mb")  # now it refuses writes, and must still be made to let KV go
    eventually(lambda: redis.client.info("memory")["used_memory"] < 9e6 or _tries(storage))


def _tries(storage):
    try:
        storage.put(KEYS[1], bytes(200_000))
    except StoreError:
        return


def test_after_one_failure_nothing_waits_for_redis_until_it_is_back(redis):
    storage = in_redis(redis, 9999)
    storage.put(KEYS[0], b"x")
    redis.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match="Timeout"):
        storage.find(KEYS[:1])
    with pytest.raises(StoreError, match="out of reach"):
        storage.find(KEYS[:1])
    redis.process.send_signal(signal.SIGCONT)
    eventually(lambda: storage.reachable)
    assert storage.find(KEYS[:1]) == [True]


@pytest.mark.parametrize("total", [b"10x0", b"", b"-5", None])
def test_damaged_accounts_are_worked_out_again(redis, total):
    storage, key = in_redis(redis, 5000), "baton:pool:kv:1:total"
    for number, each in enumerate(KEYS[:15]):
        if number == 5:
            redis.client.delete(key) if total is None else redis.client.set(key, total)
            storage = in_redis(redis, 5000)
        storage.put(each, bytes(1000))
    assert storage.size == sum(map(redis.client.strlen, redis.client.keys("*-0"))) == 5000
    assert all(redis.client.ttl(each) > 0 for each in redis.client.keys("*")), "a pool that has gone would leave them"


def test_the_kv_of_an_idle_pool_gives_way_too(start_redis):
    redis = start_redis(maxmemory="20mb", maxmemory_policy="noeviction")
    storage = in_redis(redis, 10**9)
    for key in KEYS:
        storage.put(key, bytes(200_000))
    before = storage.find(KEYS).count(True)
    redis.client.set("weights", bytes(3 << 20))
    RedisTier(storage, KV_SPEC).tidy()
    assert storage.find(KEYS).count(True) < before - 10
