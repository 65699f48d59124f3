"""State slots under the real scheduler. The runner checks that each step reads the state of exactly its own tokens."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.config.settings import WorkerSettings
from baton.engine.kv_cache import sizing
from baton.engine.kv_cache.tiers.sizes import check_tiers
from baton.protocol.job import Admitted, Failed
from baton.protocol.kv_cache_spec import KVCacheSpec, StateSpec
from baton.utils.errors import BatonError
from tests.support.scheduling import PAGE, Bench, answer

MIB = 1 << 20
# A page takes 16 KiB, and a state 4 MiB.
SPEC = KVCacheSpec(layers=2, kv_heads=2, head_size=64, page_size=16, dtype="bfloat16", state=StateSpec(4, 2, MIB // 8))


def tokens(count, seed):
    return random.Random(seed).choices(range(4), k=count)


def run(bench, prompt, max_tokens=2, **fields):
    """Returns the answer, and how many tokens were cached."""
    sequence = bench.add(prompt, max_tokens, **fields)
    bench.finish()
    assert bench.tokens(sequence) == answer(sequence.job)
    return bench.tokens(sequence), bench.of(sequence, Admitted)[0].cached_tokens


def test_the_next_turn_of_a_chat_starts_from_the_end_of_the_answer():
    bench, history = Bench(state_slots=8), tokens(30, 0)
    reply, cached = run(bench, history, 23)
    assert cached == 0
    assert run(bench, history + reply + tokens(10, 1))[1] == 52


def test_a_turn_that_drops_the_reasoning_starts_from_the_end_of_the_last_prompt():
    """Such a template also drops the opening tag, with which the last prompt ended."""
    for length in range(30, 30 + PAGE):
        bench, history = Bench(state_slots=8), tokens(length, 0)
        run(bench, [*history, 9, 9, 9, 9], 23)
        assert length - 2 * PAGE <= run(bench, history + tokens(20, 1))[1] < length


def test_a_shared_system_prompt_is_a_hit_from_the_third_request_on():
    bench, system = Bench(state_slots=8), tokens(40, 0)
    assert [run(bench, [*system, 10 + seed, *tokens(40, seed)])[1] for seed in range(4)] == [0, 0, 40, 40]


def test_requests_that_arrive_together_wait_for_the_snapshot_that_they_share():
    bench, system = Bench(pages=512, batch=64, state_slots=24), tokens(200, 0)
    sequences = [bench.add([*system, 10 + seed, *tokens(40, seed)], 2) for seed in range(6)]
    bench.finish()
    # The second is admitted when the first has computed three chunks, and leaves a snapshot there.
    assert [bench.of(each, Admitted)[0].cached_tokens for each in sequences] == [0, 0, 192, 192, 192, 192]


def test_forks_start_from_the_prompts_snapshot_even_without_the_prefix_cache():
    bench = Bench(state_slots=8, prefix_cache=False)
    sequence = bench.add(tokens(50, 0), 9, choices=[[], [], []])
    bench.finish()
    assert [bench.tokens(sequence, n) for n in range(3)] == [answer(sequence.job, choice=n) for n in range(3)]
    assert bench.scheduler.load().prompt_tokens_computed == 50 + 2 * 10
    assert not bench.scheduler.pool.states._cache


def test_a_long_answer_keeps_one_snapshot_and_evicts_no_other():
    bench, first = Bench(state_slots=6), tokens(30, 0)
    run(bench, first, 1)
    run(bench, tokens(30, 1), 150)
    assert len(bench.scheduler.pool.states._cache) == 3
    assert run(bench, first)[1] == 20


def test_routers_hear_of_a_prefix_only_while_a_snapshot_ends_it():
    reported = {}
    bench = Bench(state_slots=2, changed=reported.__setitem__)
    run(bench, tokens(30, 0), 1)
    first = list(reported)
    assert list(reported.values()) == [True] * 5, "seven pages are cached, and the snapshot follows the fifth"
    run(bench, tokens(30, 1), 1)
    assert [key for key, cached in reported.items() if not cached] == first
    bench.scheduler.pool.flush()
    assert not any(reported.values()) and not bench.scheduler.pool.states._cache


def test_a_request_is_handed_back_if_every_slot_is_in_quarantine():
    bench = Bench(state_slots=2)
    pool = bench.scheduler.pool
    quarantined = [pool.quarantine(pool.allocate([], 1)) for _ in range(2)]
    sequence = bench.add(tokens(5, 0), 2)
    bench.finish()
    assert bench.of(sequence, Failed) == [
        Failed("unavailable", "Every recurrent state slot of this worker is quarantined.")
    ]
    pool.restore(quarantined[0])
    run(bench, tokens(30, 0))


@settings(max_examples=60)
@given(
    pages=st.integers(20, 60),
    batch=st.integers(1, 40),
    overlap=st.booleans(),
    prefix_cache=st.booleans(),
    drafts=st.sampled_from([0, 5]),
    state_slots=st.integers(1, 12),
    seed=st.integers(0, 99),
)
def test_answers_are_the_same_however_few_slots_and_pages_there_are(seed, **options):
    bench, rng, sequences = Bench(**options), random.Random(seed), []
    for number in range(6):
        earlier = rng.choice(sequences).job if sequences else None
        history = (earlier.prompt + answer(earlier))[: rng.randint(0, 40)] if earlier else []
        choices = [[] for _ in range(rng.choice([1, 1, 3]))]
        sequences.append(bench.add(history + tokens(rng.randint(1, 10), number), rng.randint(1, 30), choices=choices))
        for _ in range(rng.randint(0, 20)):
            bench.step()
    bench.finish()
    for sequence in sequences:
        for choice in sequence.job.open_choices:
            assert bench.tokens(sequence, choice) == answer(sequence.job, choice=choice)
    assert bench.scheduler.pool.states.available == options["state_slots"]


@pytest.mark.parametrize(
    ("memory", "kv_tokens", "requests", "slots", "pages"),
    [
        (100, None, 256, 12, 52 * 64),  # half each
        (100, None, 2, 6, 76 * 64),  # what the requests cannot use goes to the KV
        (100, 4096, 256, 24, 256),
        (9, None, 256, 2, 64),
    ],
)
def test_states_and_pages_divide_the_memory(memory, kv_tokens, requests, slots, pages):
    budget = sizing.MemoryBudget(memory * MIB, "its memory", 0, 0)
    assert sizing.state_slots(budget, SPEC, kv_tokens, requests) == slots
    assert sizing.pool_pages(budget, SPEC, kv_tokens, 1 << 20, 512, requests) == pages


def test_a_model_whose_states_do_not_fit_is_refused():
    with pytest.raises(BatonError, match=r"The model does not fit.* 8 MiB for recurrent states"):
        sizing.pool_pages(sizing.MemoryBudget(8 * MIB, "its memory", 0, 0), SPEC, None, 4096, 512, 8)


def test_cache_tiers_are_refused():
    with pytest.raises(BatonError, match=r"kvCache\.hostSize turns on a cache tier"):
        check_tiers(WorkerSettings(model="any", kv_host_size=1 << 30), SPEC)
