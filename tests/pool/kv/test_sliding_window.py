"""Sliding and latent caches on real workers: the pages that they hold, the bytes that cross, and the cache tiers."""

import functools
import json

import pytest
from msgspec import structs

from tests.support.calls import Call, in_thread
from tests.support.checkpoints import DEEPSEEK_V3, GEMMA3, reference_tokens, tiny_checkpoint
from tests.support.engine_faults import loading_pays, together
from tests.support.pool import TOKEN, eventually, fetch, prompt, tokens_in, with_numbered_tokens

slow = pytest.mark.slow
WINDOW = 130
WINDOW_PAGES = 9  # that a token may attend to before its own page
LAYER_PAGE_BYTES = 2 * 2 * 16 * 64 * 4
MODELS = {
    "mistral": {"architecture": "mistral", "sliding_window": WINDOW},
    # One group of 2 full layers, and groups of 2, 2 and 1 sliding layers.
    "gemma": GEMMA3 | {"sliding_window": WINDOW, "num_hidden_layers": 7},
    "qwen": {"architecture": "qwen2", "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2},
    "deepseek": DEEPSEEK_V3,
}
LAYERS = {"mistral": (0, 3), "gemma": (2, 5)}  # full, sliding


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a model's folder for workers, and a function for the tokens that transformers generates."""

    @functools.cache
    def make(name):
        source = tiny_checkpoint(tmp_path_factory.mktemp("source"), **MODELS[name])
        return with_numbered_tokens(source, tmp_path_factory.mktemp("model")), functools.partial(
            reference_tokens, source
        )

    return make


def cached_tokens(server, tokens, expected):
    answer = server.request(tokens, 8)
    assert tokens_in(answer.choices[0].text) == expected(tokens, 8)
    return answer.usage.prompt_tokens_details.cached_tokens


def handover_bytes(name, full_pages, sliding_pages):
    full, sliding = LAYERS[name]
    return (full * full_pages + sliding * sliding_pages) * LAYER_PAGE_BYTES


@pytest.mark.parametrize(
    ("name", "kv_cache_tokens", "most_pages"),
    [("mistral", 256, WINDOW_PAGES + 1), ("gemma", 512, 1300 // 16 + 1 + 3 * (WINDOW_PAGES + 1))],
)
@slow
def test_kv_stops_growing_at_the_window_so_a_sequence_can_be_longer_than_the_pool(
    lab, checkpoint, name, kv_cache_tokens, most_pages
):
    model, expected = checkpoint(name)
    pool = lab.pool(model=model, kv_cache_tokens=kv_cache_tokens, max_batch_tokens=64, prepare=(brake := lab.brake()))
    in_use, held_tokens, tokens = [], [], prompt(1000, 0)
    with brake.applied(0.005):
        answer = in_thread(pool.router.complete, tokens, 300)
        while not answer.done():
            in_use.append(pool.decode.status().load.pages.in_use)
            held_tokens.append(json.loads(fetch(pool.decode.url + "/get_load", token=TOKEN)[1])[0]["num_tokens"])
    assert answer.result() == expected(tokens, 300)
    assert most_pages // 2 < max(in_use) <= most_pages and not pool.decode.status().load.retractions
    assert kv_cache_tokens // 2 < max(held_tokens) <= kv_cache_tokens
    assert pool.prefill.computed() == 999 and pool.moved_bytes() == handover_bytes(name, 63, WINDOW_PAGES + 1)
    pool.wait_until_clean()


@pytest.mark.parametrize(("name", "transport"), [("gemma", "nixl"), pytest.param("mistral", "tcp", marks=slow)])
def test_warm_prompts_compute_and_move_only_what_each_group_lacks(lab, checkpoint, name, transport):
    model, expected = checkpoint(name)
    pool, first = lab.pool(transport, model=model, max_batch_tokens=64), prompt(600, 0)

    def ask(tokens):
        """Return the tokens that prefill computed, the bytes that crossed, and the cached tokens."""
        computed, moved = pool.prefill.computed(), pool.moved_bytes()
        cached = cached_tokens(pool.router, tokens, expected)
        pool.wait_until_clean()
        return pool.prefill.computed() - computed, pool.moved_bytes() - moved, cached

    assert ask(first) == (599, handover_bytes(name, 38, 10), 0)
    assert ask(first + prompt(50, 1)) == (649 - 592, handover_bytes(name, 4, 4), 592)
    # Only prefill ever had the window before token 320. Decode still shares that prefix in its full layers.
    assert ask(first[:325] + prompt(300, 2))[:2] == (624 - 320, handover_bytes(name, 39 - 20, WINDOW_PAGES))


@slow
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_forks_and_draft_tokens_under_retraction(lab, checkpoint, prefix_cache):
    model, expected = checkpoint("gemma")
    decode = {"kv_cache_tokens": 512, "speculative_tokens": 3, "prepare": (brake := lab.brake())}
    pool = lab.pool(model=model, max_batch_tokens=64, prefix_cache=prefix_cache, decode=decode)
    prompts = [prompt(length, length) for length in (200, 290)]
    with brake.applied():  # until both have arrived, so that they overlap
        answers = [in_thread(functools.partial(pool.router.request, n=2), each, 500) for each in prompts]
        eventually(lambda: pool.decode.jobs() >= 3)
    for tokens, answer in zip(prompts, answers, strict=True):
        assert [tokens_in(choice.text) for choice in answer.result().choices] == [expected(tokens, 500)] * 2
    load = pool.decode.status().load
    assert load.retractions and load.speculated_tokens > load.speculated_tokens_accepted
    pool.wait_until_clean()


@slow
@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_a_long_request_survives_a_kill(lab, checkpoint, victim):
    model, expected = checkpoint("gemma")
    pool = lab.pool(model=model, kv_cache_tokens=512, max_batch_tokens=64, prepare=(brake := lab.brake()))
    worker, tokens = getattr(pool, victim), prompt(900, 0)
    with brake.applied(0.2):
        call = Call(pool.router, tokens, 60)
        eventually(lambda: worker.computed() > (500 if victim == "prefill" else 0))
        worker.stop()
    worker.start()
    assert call.tokens() == expected(tokens, 60) and pool.resumptions()
    pool.wait_until_clean()


def disk_tier(folder, *prepare):
    prepare = functools.partial(together, loading_pays, *prepare)
    return {"kv_disk_size": "64Mi", "kv_disk_path": folder, "prepare": prepare}


def wait_for_files(folder, count):
    eventually(lambda: len(list(folder.glob("*/*/*-[0-9]"))) == count)
    return {file.name: file.read_bytes() for file in folder.glob("*/*/*-[0-9]")}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("gemma", 1), ("deepseek", 1), *(pytest.param(name, 2, marks=slow) for name in ("gemma", "deepseek"))],
)
def test_a_new_worker_loads_a_dead_ones_chunks(lab, checkpoint, tmp_path, name, ranks):
    (model, expected), tokens = checkpoint(name), prompt(700, 0)
    server = lab.server("serve", model=model, max_batch_tokens=64, tensor_parallel=ranks, **disk_tier(tmp_path / "kv"))
    assert cached_tokens(server, tokens, expected) == 0
    wait_for_files(tmp_path / "kv", 5 if name == "deepseek" else 10)
    for size in {1, ranks}:
        server.stop()
        server.start(tensor_parallel=size)
        assert cached_tokens(server.wait_until_ready(), tokens, expected) == 640 and server.computed() == 60


def keep_every_layer():
    """As release 0.1.0 did, which masked a window and freed nothing."""
    from baton.models.base import CausalLM

    spec = CausalLM.kv_cache_spec
    CausalLM.kv_cache_spec = lambda *arguments: structs.replace(spec(*arguments), windows=())


@pytest.mark.parametrize("name", ["mistral", pytest.param("qwen", marks=slow)])
def test_chunks_are_the_same_as_those_of_a_worker_that_frees_nothing(lab, checkpoint, tmp_path, name):
    (model, expected), tokens, stored = checkpoint(name), prompt(700, 0), []
    for folder, prepare in [(tmp_path / "old", [keep_every_layer]), (tmp_path / "new", [])]:
        server = lab.server("serve", model=model, **disk_tier(folder, *prepare))
        assert cached_tokens(server, tokens, expected) == 0
        stored.append(wait_for_files(folder, 10))
        server.stop()
    # Deeper layers differ by rounding, so compare each file's size, its header and its first layer.
    old, new = ({name: (len(value), value[:65536]) for name, value in files.items()} for files in stored)
    assert old == new
    server.start(kv_disk_path=tmp_path / "old")
    assert cached_tokens(server.wait_until_ready(), tokens, expected) == 640


@slow
def test_redis_gets_the_prompt_from_prefill_and_the_answer_from_decode(lab, checkpoint, redis):
    (model, expected), tokens = checkpoint("gemma"), prompt(700, 0)
    shared = {"model": model, "kv_shared": True, "redis_url": redis.url, "prepare": loading_pays}
    turn = tokens + lab.pool(**shared).router.complete(tokens, 220)
    eventually(lambda: len(redis.client.keys("*-[0-9]")) == 2 * 7)
    server = lab.server("serve", **shared)
    assert cached_tokens(server, turn, expected) == 896
    eventually(lambda: server.hits("redis") == 896)
