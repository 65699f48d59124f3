import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.engine.plan import PENDING
from baton.protocol.job import Admitted, Failed, PromptLogprobs, SamplingParams, Tokens
from baton.protocol.step_cost import NO_TARGET, StepCostModel
from baton_sim.workers.grammar import GRAMMAR
from tests.support.scheduling import REPEATS, Bench, answer, score_of


def bits(most):
    return st.lists(st.integers(0, 1), max_size=most)


@st.composite
def requests(draw):
    choices = draw(st.lists(st.just([]), min_size=1, max_size=4) | st.lists(bits(6), min_size=1, max_size=4))
    prompt, begun = draw(st.sampled_from([[], [1] * 9, [REPEATS]])) + draw(bits(13)) + [1], any(choices)
    return {
        "prompt": prompt,
        "max_tokens": max(map(len, choices)) + draw(st.integers(int(begun), 120)),
        "scored_from": None if begun else draw(st.none() | st.integers(1, len(prompt))),
        "cache_salt": draw(st.sampled_from(["", "", "salt"])),
        "end_tokens": draw(st.sampled_from([[], [], [2, 3]])),
        "sampling": draw(st.sampled_from([SamplingParams(), SamplingParams(presence_penalty=1)])),
        "grammar": draw(st.sampled_from([None, None, GRAMMAR])),
        "choices": choices,
        "ended": draw(st.permutations(range(len(choices))))[: draw(st.integers(0, len(choices) - 1))],
        "priority": draw(st.integers(-1, 1)),
        "tenant": draw(st.sampled_from(["a", "a", "b"])),
        "request": draw(st.sampled_from(["", "batch"])),
        "logprobs": draw(st.sampled_from([None, 0, 2])),
    }


cancellations = st.tuples(st.integers(0, 5), st.none() | st.integers(-1, 4))  # a job, and one choice or all
actions = st.lists(st.one_of(requests(), requests(), st.just("step"), cancellations), min_size=5, max_size=30)


@pytest.mark.parametrize(
    "windows", [pytest.param((0,), marks=pytest.mark.slow), (2,), (0, 1, 3)], ids=["full", "sliding", "hybrid"]
)
@settings(max_examples=150)
@given(actions, st.integers(8, 60), st.integers(1, 20), st.booleans(), st.booleans(), st.sampled_from([0, 5]))
def test_any_mix_of_arrivals_and_cancellations_gives_right_tokens_and_leaks_nothing(
    windows, actions, pages, batch, overlap, cache, drafts
):
    pages += 16 * (len(windows) > 1)  # so that the longest prompt fits
    bench = Bench(pages, batch, min(batch, 8), overlap, cache, drafts, windows=windows)
    leaders, cancelled = [], {}  # with the tokens that each choice had by then
    for action in actions:
        if isinstance(action, dict):
            leaders.append(bench.add(**action))
        elif action == "step":
            for _ in range(3):
                bench.step()
        elif action[0] < len(leaders):
            leader, choice = leaders[action[0]], action[1]
            bench.scheduler.end(leader) if choice is None else bench.scheduler.end_choice(leader, choice)
            for each in leader.job.open_choices if choice is None else [choice]:
                cancelled.setdefault((leader, each), len(bench.tokens(leader, each)))
    bench.finish()

    for leader in leaders:
        for choice in range(len(leader.job.choices)):
            most = 0 if choice in leader.job.ended else cancelled.get((leader, choice))
            assert (
                bench.tokens(leader, choice) == answer(leader.job, bench.scheduler.limits.context_tokens, choice)[:most]
            )
            check_events(bench, leader, choice, whole=most is None)
    assert all(sum(len(segment.tokens) for segment in plan.segments) <= batch for plan in bench.runner.plans)
    load = bench.scheduler.load()
    assert (load.running, load.waiting, load.queued_tokens, load.pages.in_use) == (0, 0, 0, 0)
    assert cache or load.pages.free == pages


def check_events(bench, leader, choice, whole):
    job, events = leader.job, [event for event in bench.of(leader, Tokens) if event.choice == choice]
    tokens = job.tokens(choice)
    for event in events:
        start, tokens = len(tokens), tokens + event.tokens
        scores = [score_of(tokens[: end + 1], job.logprobs or 0) for end in range(start, len(tokens))]
        assert event.scores == (None if job.logprobs is None else scores or None)
    if whole:
        reason = "stop" if tokens[-1] in job.end_tokens else "length"
        assert [event.finish for event in events] == [None] * (len(events) - 1) + [reason]
        admitted, *others = [event for event in bench.of(leader, object) if not isinstance(event, Tokens)]
        assert isinstance(admitted, Admitted) and [admitted, *others] == bench.of(leader, object)[: 1 + len(others)]
        ends = range(job.scored_from or 0, len(job.prompt))
        scores = PromptLogprobs([score_of(job.prompt[: end + 1], job.logprobs or 0) for end in ends])
        assert others == ([scores] if job.scored_from else [])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_retraction_loses_no_token(overlap, prefix_cache):
    bench = Bench(pages=60, overlap=overlap, prefix_cache=prefix_cache)
    sequences = [bench.add([index] * 5, 200) for index in range(3)]
    bench.finish()
    assert bench.scheduler.retractions > 0
    assert [bench.tokens(sequence) for sequence in sequences] == [answer(sequence.job) for sequence in sequences]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_the_youngest_is_retracted(overlap, length):
    bench = Bench(pages=40, overlap=overlap)
    old, young = bench.add([0] * length, 150), bench.add([1], 150)
    bench.finish()
    assert (old.admissions, young.admissions) == (1, 2)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_job_that_a_quarantine_leaves_no_room_for_fails_and_blocks_nobody(overlap):
    bench = Bench(pages=16, overlap=overlap)
    pool = bench.scheduler.pool
    pool.quarantine(pool.allocate([], 4))
    outgrows, too_long = bench.add([1], 60, choices=[[], []]), bench.add([3] * 49, 1)
    prefills, short = bench.add([4] * 50, 1, generate=False), bench.add([2], 2)
    bench.finish()
    assert (len(bench.tokens(outgrows)), bench.tokens(short)) == (48, answer(short.job))
    for sequence in outgrows, too_long, prefills:
        [failure] = bench.of(sequence, Failed)
        assert failure is bench.of(sequence, object)[-1]
        assert failure.code == "unavailable" and "quarantine" in failure.message
    load = bench.scheduler.load()
    assert (load.running, load.waiting, load.pages.in_use) == (0, 0, 0)


def test_begun_jobs_are_admitted_first_then_lower_priorities_then_earlier_arrivals():
    bench = Bench(requests=1)
    fields = [{"priority": 1}, {}, {"priority": -1}, {}, {"priority": 9, "choices": [[1]]}]
    sequences = [bench.add([1], 3, **each) for each in fields]
    bench.finish()
    admitted = [job_id for job_id, event in bench.events if isinstance(event, Admitted)]
    assert admitted == [sequences[index].job.id for index in (4, 2, 1, 3, 0)]


def test_the_youngest_is_retracted_whatever_its_priority_and_returns_before_any_new_job():
    bench = Bench(pages=40)
    old = bench.add([0], 150, priority=9)
    bench.step()
    young = bench.add([1], 150, priority=5)
    while not bench.scheduler.retractions:
        bench.step()
    urgent = bench.add([2], 1, priority=-9)
    while not urgent.admissions:
        bench.step()
    assert (old.admissions, young.admissions) == (1, 2)


def test_the_step_cost_stays_true_while_streams_multiply_beside_prompts():
    def clock():
        """A step takes 11 ms, 1 ms for each stream and 2 ms for each token of a prompt."""
        segments = [segment for plan in bench.runner.plans for segment in plan.segments]
        work = sum(0.001 if segment.start >= 64 else 0.002 * len(segment.tokens) for segment in segments)
        return 0.011 * len(bench.runner.plans) + work

    bench = Bench(pages=2000, batch=256, requests=32, clock=clock)
    bench.scheduler.step_cost = StepCostModel(0.012, 0.002)
    sequences = [bench.add([0] * 64, 200)]
    bench.step()  # The others come after its first token, so that they are no burst.
    sequences += [bench.add([index] * 64, 200) for index in range(1, 24)]
    for sequence in sequences:
        sequence.itl_target = NO_TARGET
    while not bench.tokens(sequences[-1]):
        bench.step()
    step_cost = bench.scheduler.step_cost
    assert (step_cost.step_seconds, step_cost.token_seconds) == pytest.approx((0.011 + 0.023, 0.002), rel=0.2)


def test_a_step_is_planned_before_the_last_ones_token_is_known():
    bench = Bench(overlap=True)
    bench.add([1, 2], 3)
    bench.finish()
    assert [plan.segments[0].tokens for plan in bench.runner.plans] == [[1, 2], [PENDING], [PENDING]]


def test_a_long_prompt_is_chunked_into_what_the_streams_leave():
    bench = Bench(batch=8)
    stream = bench.add([1], 50)
    bench.step()
    long = bench.add([2] * 17, 1)
    for chunk in (7, 7, 3):
        bench.step()
        assert bench.last_step() == [(stream.number, 1), (long.number, chunk)]


def test_a_warm_prompt_computes_only_its_last_page():
    bench = Bench()
    bench.add([1] * 12, 1)
    bench.finish()
    again = bench.add([1] * 12, 1)
    bench.finish()
    assert bench.of(again, Admitted) == [Admitted(cached_tokens=8)]
    assert bench.last_step() == [(again.number, 4)]


def test_only_jobs_of_one_salt_share_pages():
    bench, cached = Bench(), []
    for salt in "", "a", "b", "a", "":
        sequence = bench.add([1] * 12, 1, cache_salt=salt)
        bench.finish()
        cached += [event.cached_tokens for event in bench.of(sequence, Admitted)]
    assert cached == [0, 0, 0, 8, 8]


@pytest.mark.parametrize(("scored_from", "cached"), [(1, 0), (8, 4), (9, 8), (20, 16)])
def test_the_cache_supplies_a_scored_prompt_only_up_to_where_its_scores_start(scored_from, cached):
    bench = Bench()
    cold = bench.add([1] * 20, 0, scored_from=scored_from)
    bench.finish()
    warm = bench.add([1] * 20, 0, scored_from=scored_from)
    bench.finish()
    assert bench.of(warm, object) == [Admitted(cached), *bench.of(cold, PromptLogprobs), Tokens([], "length")]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_prompt_retracted_halfway_has_each_token_scored_once(overlap, prefix_cache):
    bench = Bench(pages=60, batch=2, overlap=overlap, prefix_cache=prefix_cache)
    bench.add([0], 200)
    scored = bench.add(list(range(160)), 1, scored_from=1)
    while not bench.scheduler.retractions:
        bench.step()
    assert 0 < len(scored.seq_group.prompt_logprobs) < 159
    bench.finish()
    assert bench.of(scored, PromptLogprobs) == [PromptLogprobs([score_of(range(end), 0) for end in range(2, 161)])]


def test_a_waiting_sequence_takes_no_pages_and_blocks_nobody():
    bench = Bench()
    waiting, other = bench.add([1] * 9, 1), bench.add([2], 1)
    bench.scheduler.wait(waiting, "media")
    bench.finish()
    assert bench.tokens(other) and not bench.tokens(waiting) and bench.scheduler.load().pages.in_use == 0
    bench.scheduler.wake(waiting, "media")
    bench.finish()
    assert bench.tokens(waiting) == answer(waiting.job)


def test_a_held_sequence_keeps_its_pages_after_its_end_and_draws_nothing_if_it_only_prefills():
    bench = Bench()
    sequence = bench.add([1] * 10, 5, generate=False)
    bench.scheduler.hold(sequence)
    bench.finish()
    load = bench.scheduler.load()
    assert (sequence.ended, bench.tokens(sequence), load.prompt_tokens_computed, load.pages.in_use) == (True, [], 9, 3)
    bench.scheduler.drop_hold(sequence)
    assert bench.scheduler.load().pages.in_use == 0


def test_admission_leaves_running_sequences_room_to_grow():
    bench = Bench(pages=30)
    bench.add([1], 100)
    second = bench.add([2] * 60, 1)  # its 15 pages are free, but the first may soon need 16 more
    bench.step()
    assert not second.admissions
    bench.finish()
    assert bench.tokens(second) and not bench.scheduler.retractions


def test_a_job_carries_on_from_its_record():
    bench = Bench()
    whole = bench.add([1, 2, 3], 10)
    bench.finish()
    rest = bench.add([1, 2, 3], 10, choices=[bench.tokens(whole)[:4]])
    bench.step()
    [first] = bench.runner.plans[-1].segments
    assert first.samples and first.start + len(first.tokens) - first.params.prompt_length == 4
    bench.finish()
    assert bench.tokens(rest) == bench.tokens(whole)[4:]


@pytest.mark.parametrize("overlap", [False, True])
def test_accepted_drafts_save_steps_and_rejected_ones_change_nothing(overlap):
    bench = Bench(pages=100, overlap=overlap, drafts=4)
    sequence = bench.add([1, 2, 3], 300, sampling=SamplingParams(presence_penalty=1))
    bench.finish()
    load = bench.scheduler.load()
    assert bench.tokens(sequence) == answer(sequence.job)
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens
    assert len(bench.runner.plans) == 300 - load.speculated_tokens_accepted


@pytest.mark.parametrize("windows", [(0,), (0, 1, 3)])
def test_drafts_behind_drafts_keep_every_step_overlapped_and_most_of_their_gain(windows):
    steps = {}
    for overlap in False, True:
        bench = Bench(pages=200, overlap=overlap, drafts=4, windows=windows)
        sequence = bench.add([REPEATS, 1, 2], 400, logprobs=0, sampling=SamplingParams(presence_penalty=1))
        bench.finish()
        assert bench.tokens(sequence) == answer(sequence.job)
        check_events(bench, sequence, 0, whole=True)
        steps[overlap] = len(bench.runner.plans)
    behind = [each for plan in bench.runner.plans for each in plan.segments if each.unverified and each.drafts]
    assert bench.runner.idle_launches <= 2  # the first step, and one after drafts that could have ended the answer
    assert len(behind) > steps[True] / 3 and steps[True] < 1.3 * steps[False] < 300


def test_pages_that_drafts_filled_are_cached_under_the_right_hashes():
    bench = Bench(pages=200, overlap=True, drafts=4)
    first = bench.add([REPEATS, 1, 2], 200)
    bench.finish()
    again = bench.add(first.tokens[:], 20)
    bench.finish()
    assert bench.of(again, Admitted) == [Admitted(cached_tokens=200)] and bench.tokens(again) == answer(again.job)


def test_a_step_behind_drafts_waits_for_a_page_and_retracts_nobody():
    bench = Bench(pages=100, overlap=True, drafts=4)
    sequence, pool = bench.add([REPEATS, 1, 2], 200), bench.scheduler.pool
    while sequence.samples_in_flight < 2 or sequence.next_start < 4 * sequence.block_table.allocated:
        assert bench.step()
    taken, steps = pool.allocate([], pool.available), len(bench.runner.plans)
    bench.step()
    assert len(bench.runner.plans) == steps
    pool.release(taken)
    bench.finish()
    assert bench.tokens(sequence) == answer(sequence.job) and not bench.scheduler.retractions


def test_a_recurrent_model_plans_no_step_behind_drafts():
    bench = Bench(pages=200, overlap=True, drafts=4, state_slots=16)
    sequence = bench.add([REPEATS, 1, 2], 100)
    bench.finish()
    assert bench.tokens(sequence) == answer(sequence.job) and bench.scheduler.load().speculated_tokens_accepted
    assert not any(each.unverified for plan in bench.runner.plans for each in plan.segments)


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 16])
def test_a_recurrent_model_runs_ahead_of_its_masks_while_it_has_a_slot_to_spare(slots):
    bench = Bench(pages=200, overlap=True, drafts=2, state_slots=slots)
    sequences = [bench.add([1], 100, grammar=GRAMMAR, choices=[[], []]), bench.add([REPEATS, 1, 2], 50)]
    bench.finish()
    assert [bench.tokens(each) for each in sequences] == [answer(each.job) for each in sequences]
    assert bench.scheduler.pool.states.available == slots
    assert any(each.discarded for plan in bench.runner.plans for each in plan.segments) == (slots > 1)


@pytest.mark.parametrize(("gap", "chunk"), [(None, 63), (NO_TARGET, 16), (5.0, 32), (0.5, 1)])
def test_a_streams_gap_bounds_the_chunks_beside_it(gap, chunk):
    bench = Bench(batch=64)
    stream = bench.add([1], 50)
    stream.itl_target = gap
    bench.step()
    long = bench.add([2] * 100, 1)
    bench.scheduler.step_cost = StepCostModel(step_seconds=1, token_seconds=1 / 16)
    bench.step()
    assert bench.last_step() == [(stream.number, 1), (long.number, chunk)]
    assert bench.scheduler.load().queued_tokens == 100 - chunk


def test_a_backlog_of_prompts_does_not_hold_up_one_that_a_peer_computes():
    bench = Bench(batch=8)
    _, local, remote = (bench.add([token] * 20, 1, remote=token == 2) for token in range(3))
    bench.step()
    assert (local.admissions, remote.admissions) == (0, 1)


def test_a_step_that_runs_ahead_of_a_load_takes_no_draft_tokens():
    bench, prompt = Bench(drafts=3), [1, 2, 3] * 3 + [1]
    sequence = bench.add(prompt, 8)
    assert list(bench.scheduler.admit()) == [sequence] and sequence.draft_tokens()
    bench.scheduler.begin_load(sequence, 8)
    bench.scheduler.run_ahead(sequence, 8)
    (segment,) = (plan := bench.scheduler.plan()).segments
    assert plan.awaits_kv and plan.for_followers().awaits_kv
    assert (segment.start, segment.tokens, segment.samples, segment.drafts) == (8, prompt[8:9], False, 0)
