"""SmolLM2 in float32, on the native kernels and through the router, against transformers."""

import functools

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import reference_tokens
from tests.support.pool import EACH_TRANSPORT, running_pool, tokens_in, with_numbered_tokens

PAGE, CHUNK, POOL_PAGES = 16, 128, 64
PAGE_BYTES = 30 * 2 * 3 * PAGE * 64 * 4
STORY = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a green book. "
    "Ships from the south carried oranges and salt; ships from the north carried timber, wool and bad news. "
    "One winter the supply boat did not come, and she learned to bake bread from barley and seaweed. "
    "Her brother, who mended clocks in the city, sent letters full of advice that she used to light the stove. "
    "In spring a surveyor arrived with brass instruments and declared that the island was in the wrong place. "
)

reference = functools.cache(reference_tokens)


@pytest.fixture(scope="module")
def prompt(smollm):
    story = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(STORY * 4).ids

    def make(length, variant):
        """Prompts of different variants share no page."""
        return (1000 + variant, *story[variant % 50 :])[:length]

    return make


@pytest.fixture(scope="module", params=EACH_TRANSPORT)
def pool(request, smollm, tmp_path_factory):
    model = with_numbered_tokens(smollm, tmp_path_factory.mktemp("model"))
    settings = {"transport": request.param, "dtype": "float32", "kernels": "native", "max_batch_tokens": CHUNK}
    with running_pool(model, tmp_path_factory.mktemp("logs"), kv_cache_tokens=POOL_PAGES * PAGE, **settings) as pool:
        for worker in pool.prefill, pool.decode:
            worker.wait_for_log("kernels native")
        yield pool


def work_done(pool):
    pool.wait_until_clean()
    return pool.moved_bytes(), pool.prefill.computed(), pool.decode.computed()


def measured(pool, run):
    """Return the result, the pages moved, and the prompt tokens that prefill and decode computed."""
    before = work_done(pool)
    result = run()
    moved, prefilled, decoded = (after - earlier for after, earlier in zip(work_done(pool), before, strict=True))
    return result, moved / PAGE_BYTES, prefilled, decoded


def pages(tokens):
    return -(-tokens // PAGE)


SLOW_LENGTHS = [pytest.param(each, marks=pytest.mark.slow) for each in (CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 7)]


# Prefill computes all tokens but the last, so its own boundaries lie one further on.
@pytest.mark.parametrize("length", [1, 2, *range(PAGE - 1, PAGE + 3), CHUNK + 2, *SLOW_LENGTHS])
def test_a_cold_prompt_crosses_whole_and_decode_computes_one_token_of_it(pool, smollm, prompt, length):
    tokens = prompt(length, variant=length)
    outcome = measured(pool, lambda: pool.router.complete(tokens, 6))
    assert outcome == (reference(smollm, tokens, 6), pages(length - 1), length - 1, 1)


def test_layers_land_while_later_ones_are_computed(pool, prompt):
    def overlapped():
        return pool.decode.metric("baton_kv_transfer_overlapped_bytes_total", transport=pool.transport)

    before = overlapped()
    _, moved, *_ = measured(pool, lambda: pool.router.complete(prompt(CHUNK + 1, variant=300), 1))
    # One chunk: whatever landed before its last layer was computed is a whole number of earlier layers.
    layers = (overlapped() - before) / (moved * PAGE_BYTES / 30)
    assert layers in range(1, 30)


def test_warm_caches_send_only_the_pages_that_decode_lacks(pool, smollm, prompt):
    short, long = prompt(3 * PAGE + 5, variant=301), prompt(6 * PAGE + 1, variant=301)
    assert pool.router.request(short, 1).usage.prompt_tokens_details.cached_tokens == 0

    for cached_pages, moved_pages in [(3, 3), (6, 0)]:
        reply, *work = measured(pool, lambda: pool.router.request(long, 6))
        assert tokens_in(reply.choices[0].text) == reference(smollm, long, 6)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached_pages * PAGE
        assert work == [moved_pages, moved_pages * PAGE, 1]


@pytest.mark.slow
def test_sixteen_at_once(pool, smollm, prompt):
    prompts = [prompt(5 + 4 * index, variant=400 + index) for index in range(16)]
    outcome = measured(pool, lambda: pool.router.complete_together(prompts, 8))
    handed_over = [len(tokens) - 1 for tokens in prompts]
    expected = [reference(smollm, tokens, 8) for tokens in prompts]
    assert outcome == (expected, sum(map(pages, handed_over)), sum(handed_over), 16)


@pytest.mark.slow
def test_retraction_loses_no_token(pool, smollm, prompt):
    # Admitted with room for 64 more tokens each, the eight then need 8 * 12 of the 64 pages.
    prompts = [prompt(PAGE - 1, variant=500 + index % 2) for index in range(8)]
    before = pool.decode.metric("baton_retractions_total")
    answers, moved, *_ = measured(pool, lambda: pool.router.complete_together(prompts, 170))
    assert pool.decode.metric("baton_retractions_total") > before
    assert moved == 8
    assert answers == [reference(smollm, tokens, 170) for tokens in prompts]
