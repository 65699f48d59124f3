"""The real scheduler and step loop, over a runner whose "KV" is the tokens themselves."""

import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core.job import Admitted, Job, Sampling, Tokens
from baton.core.pace import NO_TARGET, Pace
from baton.engine.loop import Engine
from baton.engine.pages import PagePool
from baton.engine.plan import PENDING, StepResult
from baton.engine.scheduler import Limits, Scheduler

PAGE = 4


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 4


def answer(job, context=10**9):
    tokens = job.tokens()
    while len(tokens) < min(len(job.prompt) + job.max_tokens, context):
        tokens.append(next_token(tokens))
        if tokens[-1] in job.end_tokens:
            break
    return tokens[len(job.tokens()) :]


class TokenRunner:
    """A step runs only when its result is asked for, as late as a GPU might, so that a page reused early shows."""

    def __init__(self):
        self.plans = []
        self._slots = {}
        self._drawn = {}

    def launch(self, plan, hooks=None):
        self.plans.append(plan)
        return lambda: self._run(plan)

    def _run(self, plan):
        drawn = {}
        for segment in plan.segments:
            tokens = self._drawn[segment.sequence] if segment.tokens == [PENDING] else segment.tokens
            end = segment.start + len(tokens)
            assert len(segment.pages) == -(-end // PAGE)
            slots = [(segment.pages[position // PAGE], position % PAGE) for position in range(end)]
            # Like KV, a slot's content depends on all that came before it.
            context = self._slots[slots[segment.start - 1]] if segment.start else []
            for slot, token in zip(slots[segment.start :], tokens, strict=True):
                self._slots[slot] = context = [*context, token]
            assert all(self._slots[slot] == context[: position + 1] for position, slot in enumerate(slots))
            drawn[segment.sequence] = []
            for length, draw in enumerate(segment.draws(), end - segment.drafts):
                assert not draw.sampling.penalised or draw.prompt + draw.answer == context[:length]
                drawn[segment.sequence].append(next_token(context[:length]))
        self._drawn = drawn
        return StepResult(list(drawn.values()))


class Bench:
    def __init__(self, pages=64, batch=16, requests=8, overlap=False, prefix_cache=True, drafts=0):
        self.scheduler = Scheduler(
            PagePool(pages, prefix_cache), Limits(PAGE, pages * PAGE, batch, requests, drafts), b""
        )
        self.runner = TokenRunner()
        self.engine = Engine(self.scheduler, self.runner, lambda events, _: self.events.extend(events), overlap)
        self.events = []
        self._jobs = 0

    def admitted(self, sequence):
        pass

    def hooks(self, plan):
        return None

    def add(self, prompt, max_tokens, generate=True, **fields):
        self._jobs += 1
        job = Job(id=str(self._jobs), fingerprint="", prompt=prompt, max_tokens=max_tokens, **fields)
        return self.scheduler.add(job, generate)

    def step(self):
        return self.engine.step(self)

    def finish(self):
        assert any(not self.step() for _ in range(10_000)), "the engine never went idle"

    def of(self, sequence, kind):
        return [event for job_id, event in self.events if job_id == sequence.job.id and isinstance(event, kind)]

    def tokens(self, sequence):
        return [token for event in self.of(sequence, Tokens) for token in event.tokens]

    def last_step(self):
        return [(segment.sequence, len(segment.tokens)) for segment in self.runner.plans[-1].segments]


requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            list.__add__, st.sampled_from([[], [1] * 9]), st.lists(st.integers(0, 1), min_size=1, max_size=14)
        ),
        "max_tokens": st.integers(1, 120),
        "end_tokens": st.sampled_from([[], [], [2, 3]]),
        "sampling": st.sampled_from([Sampling(), Sampling(presence_penalty=1)]),
    }
)
actions = st.lists(st.one_of(requests, requests, st.just("step"), st.integers(0, 9)), min_size=5, max_size=40)


@settings(max_examples=150)
@given(actions, st.integers(6, 60), st.integers(1, 20), st.booleans(), st.booleans(), st.sampled_from([0, 5]))
def test_any_mix_of_arrivals_and_cancellations_gives_right_tokens_and_leaks_nothing(
    actions, pages, batch, overlap, cache, drafts
):
    bench = Bench(pages, batch, min(batch, 8), overlap, cache, drafts)
    sequences, cancelled = [], set()
    for action in actions:
        if isinstance(action, dict):
            sequences.append(bench.add(**action))
        elif action == "step":
            for _ in range(3):
                bench.step()
        elif action < len(sequences):
            bench.scheduler.end(sequences[action])
            cancelled.add(sequences[action])
    bench.finish()

    for sequence in sequences:
        expected, got = answer(sequence.job, pages * PAGE), bench.tokens(sequence)
        assert got == (expected[: len(got)] if sequence in cancelled else expected)
        if sequence not in cancelled:
            reason = "stop" if got[-1] in sequence.job.end_tokens else "length"
            finishes = [event.finish for event in bench.of(sequence, Tokens)]
            assert finishes == [None] * (len(finishes) - 1) + [reason]
            assert len(bench.of(sequence, Admitted)) == 1
    assert all(sum(len(segment.tokens) for segment in plan.segments) <= batch for plan in bench.runner.plans)
    load = bench.scheduler.load()
    assert (load.running, load.waiting, load.pages.in_use) == (0, 0, 0)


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


def test_a_sequence_that_waits_for_quarantined_pages_blocks_nobody():
    bench = Bench(pages=16)
    pool = bench.scheduler.pool
    withheld = pool.quarantine(pool.lease([], 4))
    long = bench.add([1], 60)
    bench.finish()
    short = bench.add([2], 2)
    bench.finish()
    assert (len(bench.tokens(long)), bench.tokens(short)) == (48, answer(short.job))
    pool.restore(withheld)
    bench.finish()
    assert bench.tokens(long) == answer(long.job)


def test_the_pace_stays_true_while_streams_multiply_beside_prompts(monkeypatch):
    bench = Bench(pages=2000, batch=256, requests=32)

    def clock():
        """A step takes 11 ms, 1 ms for each stream and 2 ms for each token of a prompt."""
        segments = [segment for plan in bench.runner.plans for segment in plan.segments]
        work = sum(0.001 if segment.start >= 64 else 0.002 * len(segment.tokens) for segment in segments)
        return 0.011 * len(bench.runner.plans) + work

    monkeypatch.setattr("baton.engine.loop.time", SimpleNamespace(perf_counter=clock))
    bench.scheduler.pace = Pace(0.012, 0.002)
    sequences = [bench.add([index] * 64, 200) for index in range(24)]
    for sequence in sequences:
        sequence.gap_seconds = NO_TARGET
    while not bench.tokens(sequences[-1]):
        bench.step()
    pace = bench.scheduler.pace
    assert (pace.step_seconds, pace.token_seconds) == pytest.approx((0.011 + 0.023, 0.002), rel=0.2)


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


def test_a_waiting_sequence_takes_no_pages_and_blocks_nobody():
    bench = Bench()
    waiting, other = bench.add([1] * 9, 1), bench.add([2], 1)
    waiting.waits.add("anything")
    bench.finish()
    assert bench.tokens(other) and not bench.tokens(waiting) and bench.scheduler.load().pages.in_use == 0
    waiting.waits.clear()
    bench.finish()
    assert bench.tokens(waiting) == answer(waiting.job)


def test_a_held_sequence_keeps_its_pages_after_its_end_and_draws_nothing_if_it_only_prefills():
    bench = Bench()
    sequence = bench.add([1] * 10, 5, generate=False)
    sequence.holds += 1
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
    assert bench.runner.plans[-1].segments[0].draw.position == 4
    bench.finish()
    assert bench.tokens(rest) == bench.tokens(whole)[4:]


@pytest.mark.parametrize("overlap", [False, True])
def test_right_guesses_save_steps_and_wrong_ones_change_nothing(overlap):
    bench = Bench(pages=100, overlap=overlap, drafts=4)
    sequence = bench.add([1, 2, 3], 300, sampling=Sampling(presence_penalty=1))
    bench.finish()
    load = bench.scheduler.load()
    assert bench.tokens(sequence) == answer(sequence.job)
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens
    assert len(bench.runner.plans) == 300 - load.speculated_tokens_accepted


@pytest.mark.parametrize(("gap", "chunk"), [(None, 63), (NO_TARGET, 16), (5.0, 32), (0.5, 1)])
def test_a_streams_gap_bounds_the_chunks_beside_it(gap, chunk):
    bench = Bench(batch=64)
    stream = bench.add([1], 50)
    stream.gap_seconds = gap
    bench.step()
    long = bench.add([2] * 100, 1)
    bench.scheduler.pace = Pace(step_seconds=1, token_seconds=1 / 16)
    bench.step()
    assert bench.last_step() == [(stream.number, 1), (long.number, chunk)]
    assert bench.scheduler.load().queued_tokens == 100 - chunk


def test_a_backlog_of_prompts_does_not_hold_up_one_that_a_peer_computes():
    bench = Bench(batch=8)
    _, local, remote = (bench.add([token] * 20, 1) for token in range(3))
    remote.remote = True
    bench.step()
    assert (local.admissions, remote.admissions) == (0, 1)
