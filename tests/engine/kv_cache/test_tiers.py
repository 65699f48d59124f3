"""Loads that overlap a step, come late, fail or are cancelled, on the real runner."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest

from baton.engine.kv_cache.tiers import load, manager, prefetch
from baton.engine.kv_cache.tiers.host import HostTier
from baton.engine.kv_cache.tiers.policy import TierMatch, choose_chunks
from baton.engine.kv_cache.tiers.pool_copy import PoolChunkCopier
from baton.engine.kv_cache.tiers.writer import TierWriter
from baton.kernels.selector import choose_kernels
from baton.protocol.block_hash import hash_blocks
from baton.protocol.job import Job
from baton.protocol.wire import JobDispatch
from baton_prefill.connector import PrefillConnector
from tests.support.checkpoints import GEMMA3, reference_tokens, tiny_checkpoint
from tests.support.steps import make_prompts, make_runner
from tests.support.tiering import GatedTier, Tiered, filled

PROMPT, OTHER = make_prompts(300, 20)
either_loop = pytest.mark.parametrize("overlap", [False, True])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def runner(model):
    return make_runner(model, partial(choose_kernels, "auto", "auto"), page_size=16, context=1024)


@pytest.fixture
def tier(runner, model):
    tier, answer = filled(runner, PROMPT)
    assert answer == reference_tokens(model, PROMPT, 4)
    return tier


@pytest.mark.parametrize(("length", "cached"), [(127, 0), (128, 112), (129, 128), (256, 240), (257, 256), (300, 256)])
def test_a_prompt_of_any_length_loads_all_that_it_may(runner, tier, model, length, cached):
    worker = Tiered(runner, tier)
    assert worker.answer(PROMPT[:length]) == (cached, reference_tokens(model, PROMPT[:length], 4))
    assert (tier.counts.hit_tokens, worker.computed) == (cached, length - cached)


def test_a_load_starts_where_the_prefix_cache_ends(runner, tier, model):
    worker = Tiered(runner, tier)
    worker.answer(PROMPT[:50], 1)
    assert worker.answer(PROMPT, choices=[[], []])[0] == 256 and tier.counts.hit_tokens == 256 - 48
    assert worker.answer(PROMPT)[1] == reference_tokens(model, PROMPT, 4)


def test_a_scored_prompt_loads_only_what_comes_before_its_scores(runner, tier):
    assert Tiered(runner, tier).answer(PROMPT, logprobs=0, scored_from=200)[0] == 192


def test_nothing_is_loaded_that_is_quicker_to_compute(runner, tier, model):
    assert Tiered(runner, tier, token_seconds=1e-7).answer(PROMPT) == (0, reference_tokens(model, PROMPT, 4))


@either_loop
def test_a_step_runs_while_the_last_layer_is_still_to_come(runner, tier, model, overlap, monkeypatch):
    monkeypatch.setattr(prefetch, "STALL_SECONDS", 30)
    worker, last = Tiered(runner, tier, overlap), tier.hold(2)
    worker.before_launch = lambda plan: last.set()  # so the load cannot have ended before a step began
    assert worker.answer(PROMPT) == (256, reference_tokens(model, PROMPT, 4))
    assert [(each.start, len(each.tokens), each.discarded) for each in worker.segments[:2]] == [
        (256, 43, False),
        (299, 1, False),
    ]


@either_loop
@pytest.mark.parametrize(("ending", "cached"), [("late", 256), ("broken", 0), ("never", 0)])
def test_a_step_that_outruns_its_load_is_void_and_harms_nobody(
    runner, tier, model, overlap, ending, cached, monkeypatch
):
    monkeypatch.setattr(manager, "TIMEOUT_SECONDS", 0.5 - 25.6 if ending == "never" else 60)
    worker, gate = Tiered(runner, tier, overlap), tier.hold(1)
    tier.broken_at = 1 if ending == "broken" else None
    loading, neighbour = worker.submit(PROMPT), worker.submit(OTHER, 200)
    worker.run_until(lambda: any(each.discarded for each in worker.segments))
    if ending != "never":
        gate.set()
    assert worker.finish(loading) == (cached, reference_tokens(model, PROMPT, 4))
    gate.set()
    assert worker.finish(neighbour)[1] == reference_tokens(model, OTHER, 200)
    assert (tier.counts.hit_tokens, tier.counts.failures) == (cached, not cached)
    assert worker.answer(PROMPT) == (288, reference_tokens(model, PROMPT, 4)), "wrong KV was cached"
    assert worker.scheduler.pool.counts().in_use == 0


def test_a_cancelled_load_gives_its_pages_back_at_once_and_writes_none_later(runner, tier):
    worker, gate = Tiered(runner, tier), tier.hold(0)
    sequence = worker.submit(PROMPT)
    worker.run_until(lambda: tier._readers)
    worker.engine.close_request(sequence.job.id)
    assert worker.scheduler.pool.counts().free == runner.pages
    gate.set()
    worker.run_until(lambda: not tier._readers)
    assert runner.pool.isnan().all() and not worker.events


def test_a_page_that_is_evicted_while_it_is_copied_is_not_stored(runner):
    pool, tier, memory = (
        Tiered(runner, GatedTier(runner)).scheduler.pool,
        GatedTier(runner),
        PoolChunkCopier(runner.pool),
    )
    block_table = pool.allocate([], 16)
    pool.publish(block_table, hashes := hash_blocks(b"", PROMPT[:256], 16))
    last, gather = block_table.groups[0].pages[-1], memory.gather
    pool.release(block_table)

    def gather_and_lose_the_last_page(pages, chunk):
        gather(pages, chunk)
        if last in pages:
            pool.allocate([], runner.pages - 15)

    memory.gather = gather_and_lose_the_last_page
    TierWriter(tier, runner.kv_spec, pool, memory, 8, lambda: None).write(hashes)
    assert tier.find(hashes[7::8]) == [True, False]


def test_a_full_tier_keeps_the_start_of_a_prefix_and_what_is_being_read(runner):
    worker = Tiered(runner, tier := GatedTier(runner, chunks=3))
    long, short, other = make_prompts(600, 130, 390)
    hashes = {id(each): hash_blocks(b"", each, 16)[7::8] for each in (long, short, other)}

    def read(prompt, *held):
        worker.answer(prompt, 1)
        worker.run_until(lambda: list(map(tier.holds, hashes[id(prompt)])) == list(held))

    read(long, True, True, True, False)
    read(short, True)
    assert list(map(tier.holds, hashes[id(long)])) == [True, True, False, False]
    next(reading := tier.read(hashes[id(short)], [0]))
    worker.answer(other, 1)
    worker.run_until(lambda: tier.holds(hashes[id(other)][2]))  # the last write, after which nothing is evicted
    assert tier.holds(hashes[id(short)][0]) and tier.held_bytes == 3 * 8 * runner.kv_spec.page_bytes
    reading.close()


def test_a_long_load_is_read_in_bounded_batches(runner, tier, model, monkeypatch):
    monkeypatch.setattr(load, "CHUNKS_AT_ONCE", 1)
    asked, read = [], tier.read
    tier.read = lambda hashes, layers: asked.append(len(hashes)) or read(hashes, layers)
    assert Tiered(runner, tier).answer(PROMPT) == (256, reference_tokens(model, PROMPT, 4)) and asked == [1, 1]


def test_a_tier_that_was_slow_is_not_read_until_a_minute_has_passed(runner, tier, monkeypatch):
    monkeypatch.setattr(GatedTier, "measured", HostTier.measured)
    tier.measured(1, 1e6, manager.active_time())
    assert Tiered(runner, tier).answer(PROMPT)[0] == 0
    tier.measured(1, 1e6, manager.active_time() - 61)
    assert Tiered(runner, tier).answer(PROMPT)[0] == 256


def test_a_tier_that_hangs_holds_up_no_other(runner, tier):
    (other,) = make_prompts(301)
    hung, _ = filled(runner, other[::-1])
    worker, gate = Tiered(runner, tier, slower=[hung]), hung.hold(0)
    for count in range(1, manager.LOADERS + 1):
        sequence = worker.submit(other[::-1])
        worker.run_until(lambda count=count: max(hung._readers.values(), default=0) == count)
        worker.engine.close_request(sequence.job.id)
    assert worker.answer(PROMPT)[0] == 256 and not tier.counts.failures
    gate.set()


def test_a_slow_lookup_stops_no_stream_and_the_next_request_makes_none(runner, tier, model, monkeypatch):
    monkeypatch.setattr(manager, "TIMEOUT_SECONDS", 60)
    tier.remote, gate = True, threading.Event()
    tier.find = lambda hashes: [gate.wait(60)] * len(hashes)
    worker = Tiered(runner, tier)
    looking = worker.submit(PROMPT)
    assert worker.answer(OTHER)[1] == reference_tokens(model, OTHER, 4) and looking.waits
    worker.tiers._lookups[looking.job.id].deadline = 0
    assert worker.finish(looking) == (0, reference_tokens(model, PROMPT, 4)) and tier.counts.failures == 1
    assert not worker.submit(PROMPT[::-1]).waits
    gate.set()


def test_prefill_sends_nothing_of_a_void_step(runner, tier):
    sent = []

    def open_rooms(callbacks):
        return SimpleNamespace(
            offer=lambda offer, _: callbacks.start(offer.id, [0]),
            send_logprobs=None,
            send_layers=lambda layers, final, _=None: sent.extend(
                runner.pool[layer, pages.sources].clone() for layer in layers for pages in final
            ),
        )

    worker = Tiered(runner, tier, connector=partial(PrefillConnector, kv_spec=runner.kv_spec, open_rooms=open_rooms))
    gate, job = tier.hold(1), Job(id="j", fingerprint="", prompt=[*PROMPT[:288], 5], max_tokens=1)
    sequence = worker.engine.add_request(JobDispatch(job=job, bootstrap_room=1))
    worker.run_until(lambda: any(each.discarded for each in worker.segments))
    assert not sent
    gate.set()
    worker.run_until(lambda: sequence.ended)
    assert sum(map(len, sent)) == 18 * runner.kv_spec.layers and not any(each.isnan().any() for each in sent)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Layer 2 has full attention, and the other four a window of two pages."""
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), **GEMMA3 | {"sliding_window": 30})


@either_loop
@pytest.mark.parametrize("broken_at", [None, 3])
def test_sliding_layers_load_their_last_window_and_a_failed_load_keeps_the_cached_one(hybrid, overlap, broken_at):
    runner = make_runner(hybrid, partial(choose_kernels, "auto", "auto"), page_size=16, context=1024)
    tier, answer = filled(runner, PROMPT)
    worker, read, asked = Tiered(runner, tier, overlap), tier.read, {}
    worker.answer(PROMPT[:70], 1)
    tier.broken_at = broken_at
    tier.read = lambda hashes, layers: asked.update(dict.fromkeys(layers, len(hashes))) or read(hashes, layers)
    assert worker.answer(PROMPT) == (64 if broken_at else 256, answer) and answer == reference_tokens(hybrid, PROMPT, 4)
    assert asked == {0: 1, 1: 1, 2: 2, 3: 1, 4: 1} and worker.scheduler.pool.counts().in_use == 0


@pytest.mark.parametrize(
    ("stored", "window", "loaded"),
    [("0123", 0, "0123"), ("013", 0, "01"), ("0123", 3, "23"), ("23", 3, "23"), ("013", 3, "01"), ("3", 3, "")],
)
def test_where_every_layer_slides_only_the_chunks_of_the_last_window_are_needed(stored, window, loaded):
    hashes = [f"{page // 2}".encode() for page in range(8)]
    match = TierMatch(frozenset(each.encode() for each in stored), chunk_seconds=0.1)
    chunks = choose_chunks(hashes, range(8), {"tier": match}, 2, window, page_seconds=1)
    assert b"".join(each.block_hash for each in chunks).decode() == loaded
