import math
import random
import statistics
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from baton.engine.plan import SequenceSegment, StepPlan
from baton.engine.scheduler import step_cost_estimator
from baton.engine.scheduler.step_cost_estimator import StepCostEstimator, allowance, initial_step_cost
from baton.protocol.step_cost import NO_TARGET, ChunkBudget, StepCostModel
from tests.support.scheduling import Bench

STREAM = SequenceSegment(0, 9, [1, 2, 3], [], samples=True, drafts=2)


class Worker:
    """Reads prompts in the chunks that its step cost allows. Its steps take what the `real` step_cost says."""

    def __init__(self, real, first, gap=0.03, noise=0.0, seed=0):
        self.real, self.step_cost, self.gap, self.slowdown = real, first, gap, 1
        self.estimator, self.steps = StepCostEstimator(), 0
        self._noise = partial(random.Random(seed).lognormvariate, 0, noise)

    def step(self, start=0, count=0, streams=1, frozen=0):
        seconds = self.real.step_seconds + (count and self.real.fixed_seconds(start))
        seconds += self.real.span_seconds(start, count)
        plan = StepPlan([STREAM] * streams + [SequenceSegment(1, start, [1] * count, [])] * bool(count))
        self.step_cost = self.estimator.updated(self.step_cost, plan, self.slowdown * self._noise() * seconds + frozen)
        self.steps += 1
        return seconds

    def read(self, end, start=0):
        """Beside a stream. It returns each step's time, without the noise."""
        times = []
        while start < end:
            count = ChunkBudget(self.step_cost, [self.gap]).take(start, end - start) if self.steps % 8 else 0
            times.append(self.step(start, count))
            start += count
        return times

    def read_alone(self, end, chunk=256):
        for start in range(0, end, chunk):
            self.step(start, chunk, streams=0)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("token_seconds", [5e-5, 2e-4])
def test_prompts_take_as_long_as_each_other_beside_a_fixed_cost_that_was_not_known(token_seconds, noise):
    worker = Worker(StepCostModel(0.013, token_seconds, 0.006), StepCostModel(0.013, token_seconds), noise=noise)
    times = [worker.read(2000) for _ in range(3)]
    assert max(map(sum, times)) < 1.4 * min(map(sum, times))
    assert max(map(max, times)) < 0.03
    assert worker.step_cost.chunk_seconds == pytest.approx(0.006, rel=0.25)


def test_chunks_shrink_deep_in_a_prompt_but_not_to_nothing_for_the_kv_that_each_reads():
    worker = Worker(StepCostModel(0.008, 3e-5, 0.004, 1e-9, 4e-8), StepCostModel(0.008, 3e-5), gap=0.05, noise=0.05)
    times = worker.read(100_000)
    assert max(times) < 0.04 and statistics.median(times[-50:]) == pytest.approx(0.036, rel=0.1)


def test_the_step_cost_converges_on_every_cost_from_steps_that_differ():
    real, rng = StepCostModel(0.02, 0.002, 0.01, 1e-6, 2e-6), random.Random(0)
    worker = Worker(real, StepCostModel(0.2, 0.02))
    for _ in range(8000):
        worker.step(rng.randrange(8000), rng.choice([0, 2, 10, 100]))
    assert structs.astuple(worker.step_cost)[:5] == pytest.approx(structs.astuple(real)[:5], rel=0.01)


@pytest.mark.parametrize(("chunk", "first"), [(1, StepCostModel(1, 0.008)), (100, StepCostModel(1, 1))])
def test_the_step_cost_converges_on_what_streams_and_a_chunk_of_one_size_each_cost(chunk, first):
    """One size cannot tell a chunk's fixed cost from its tokens', so their sum is compared."""
    step_cost, estimator = first, StepCostEstimator()
    for _ in range(2000):
        step_cost = estimator.updated(step_cost, StepPlan([STREAM]), 0.02)
        step_cost = estimator.updated(
            step_cost, StepPlan([STREAM, SequenceSegment(1, 0, [1] * chunk, [])]), 0.02 + 0.004 * chunk
        )
    found = step_cost.step_seconds, step_cost.chunk_seconds + step_cost.span_seconds(0, chunk)
    assert found == pytest.approx((0.02, 0.004 * chunk), rel=0.01)


def test_chunks_of_one_size_at_one_position_move_no_cost_far():
    real = StepCostModel(0.02, 0.002, 0.01, 1e-6)
    worker = Worker(real, real, noise=0.1)
    for _ in range(3000):
        worker.step(0, 256, streams=0)
    assert worker.step_cost.span_seconds(0, 256) == pytest.approx(real.span_seconds(0, 256), rel=0.2)
    assert worker.step_cost.span_seconds(4000, 8) == pytest.approx(real.span_seconds(4000, 8), rel=0.5)


def test_a_long_prompt_teaches_the_cost_of_attention_and_a_rest_keeps_it():
    real, first = StepCostModel(3e-4, 5e-6, 5e-4, 7e-9), StepCostModel(3e-4, 5e-6, 5e-4, 6e-10)
    worker = Worker(real, first, noise=0.05)
    worker.read_alone(50_000)
    for step_cost in worker.step_cost, worker.estimator.after_idle(worker.step_cost, first):
        assert step_cost.span_seconds(0, 50_000) == pytest.approx(real.span_seconds(0, 50_000), rel=0.3)
        assert step_cost.span_seconds(0, 100) < 3 * real.span_seconds(0, 100)
    assert 25_000 < worker.step_cost.mean_position < 40_000


@pytest.mark.parametrize(("count", "streams"), [(0, 1), (50, 1), (256, 0)])
@pytest.mark.parametrize("warm", [False, True])
def test_a_freeze_hardly_moves_the_step_cost(count, streams, warm):
    real = StepCostModel(0.013, 1e-4, 0.006)
    worker = Worker(real, real)
    worker.read(2000 * warm)
    worker.step(0, count, streams, frozen=11)
    assert structs.astuple(worker.step_cost)[:3] == pytest.approx(structs.astuple(real)[:3], rel=0.5)


def test_a_slow_spell_is_believed_within_a_few_steps_and_so_is_its_end():
    real = StepCostModel(0.02, 0.002, 0.01)
    worker = Worker(real, real)
    for worker.slowdown in 1, 4, 1:
        for _ in range(5):
            worker.step(0, 256, streams=0)
        assert worker.step_cost.span_seconds(0, 256) == pytest.approx(worker.slowdown * 0.512, rel=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_chunks_stay_sound_through_heavy_noise_freezes_and_slow_spells(seed):
    real, rng = StepCostModel(0.013, 1e-4, 0.006), random.Random(seed)
    worker = Worker(real, StepCostModel(0.013, 1e-4), noise=0.3, seed=seed)
    for worker.slowdown in [1, 4, 1, 1] * 3:
        worker.step(0, 10, frozen=rng.choice([0.05, 11]))
        times = worker.read(2000)
        assert max(times) < 0.06
    assert len(times) < 150  # 40 at best


def test_a_rest_forgets_a_slow_spell():
    real = StepCostModel(0.02, 0.002, 0.01, 1e-6)
    worker = Worker(real, real)
    worker.slowdown = 4
    worker.read(1000)
    rested = worker.estimator.after_idle(worker.step_cost, real)
    assert structs.astuple(rested)[:3] == structs.astuple(real)[:3] and rested.attention_seconds < 2e-6


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([StepCostModel(), StepCostModel(0.01, 1e-4)]),
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 300), st.integers(0, 3), st.floats(0, 1000)), max_size=30),
)
def test_no_steps_make_a_step_cost_that_cannot_size_a_chunk(first, steps):
    worker = Worker(StepCostModel(1e-6), first)
    for start, count, streams, seconds in steps:
        worker.step(start, count, streams or not count, frozen=seconds)
        assert all(0 <= each < math.inf for each in structs.astuple(worker.step_cost))
        assert 1 <= ChunkBudget(worker.step_cost, [0.03, NO_TARGET]).take(start, 100) <= 100


def test_the_prompts_of_a_step_share_its_time_each_at_its_own_cost():
    budget = ChunkBudget(StepCostModel(0.01, 1e-4, 0.005, 1e-7), [0.1, 0.2])
    assert [budget.take(0, 100), budget.take(9000, 1000), budget.take(0, 100)] == [100, 34, 0]


@pytest.mark.parametrize("seconds", [0.001, 0.3, 5])
def test_tokens_for_a_time_are_the_inverse_of_the_time_for_tokens(seconds):
    step_cost = StepCostModel(0.01, 1e-4, 0.005, 1e-7)
    after, before = step_cost.tokens_after(3000, seconds), step_cost.tokens_before(10_000, seconds)
    assert step_cost.span_seconds(3000, after) <= seconds < step_cost.span_seconds(3000, after + 1)
    assert (
        step_cost.span_seconds(10_000 - before, before) <= seconds < step_cost.span_seconds(9999 - before, before + 1)
    )


def test_a_steps_allowance_is_seconds_for_streams_and_grows_with_tokens_and_context():
    def allowed(start, tokens):
        return allowance(StepCostModel(0.02, 0.003), [StepPlan([SequenceSegment(0, start, [0] * tokens, [])])])

    assert 5 < allowed(100, 1) < 6
    assert allowed(0, 8000) > 20 * 8000 * 0.003
    assert allowed(100_000, 256) > 100 * allowed(0, 256)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_is_overdue_only_beyond_its_allowance_and_never_while_idle(monkeypatch, overlap):
    clock, seen = SimpleNamespace(now=0.0), []
    bench = Bench(batch=64, overlap=overlap, clock=lambda: clock.now)
    bench.scheduler.step_cost, run = StepCostModel(0.01, 0.1), bench.runner._run

    def slowly(*step):
        for seconds in 100, 100:
            clock.now += seconds
            seen.append(bench.engine.overdue())
        return run(*step)

    monkeypatch.setattr(bench.runner, "_run", slowly)
    bench.add([1] * 64, 1)
    bench.finish()
    clock.now += 1e6
    assert [*seen, bench.engine.overdue()] == [False, True, False]


def test_the_short_tails_of_cache_hits_make_tokens_look_neither_dear_nor_free():
    step_cost, estimator = StepCostModel(0.01, 3e-5), StepCostEstimator()
    for tail in [1, 20] * 100:
        step_cost = estimator.updated(step_cost, StepPlan([SequenceSegment(0, 4096, [1] * tail, [])]), 0.011)
    assert step_cost.span_seconds(0, 4096) == pytest.approx(4096 * 3e-5, rel=0.05)


def start_up(monkeypatch, real, preempted=()):
    """The first cost model and every step's size, where the steps numbered in `preempted` take 8 ms more."""
    clock, sizes = SimpleNamespace(now=0.0), []

    def launch(plan):
        for segment in plan.segments:
            chunk = 0 if segment.samples else real.chunk_seconds + len(segment.tokens) * real.token_seconds
            clock.now += real.step_seconds + chunk + 0.008 * (len(sizes) in preempted)
            sizes.append(len(segment.tokens))
        return lambda: None

    monkeypatch.setattr(step_cost_estimator, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return initial_step_cost(SimpleNamespace(launch=launch), 16, 128), sizes


@pytest.mark.parametrize("in_a_row", [2, 5])
def test_preempted_steps_at_start_up_do_not_change_the_first_costs(monkeypatch, in_a_row):
    real = StepCostModel(4e-4, 2e-6, 1e-4)
    _, sizes = start_up(monkeypatch, real)
    for first in range(len(sizes)):
        step_cost, _ = start_up(monkeypatch, real, range(first, first + in_a_row))
        assert structs.astuple(step_cost)[:3] == pytest.approx(structs.astuple(real)[:3])


def test_long_steps_are_timed_only_twice_at_start_up(monkeypatch):
    assert start_up(monkeypatch, StepCostModel(0.2, 0.01))[1] == [1, 1, 32, 32]


@pytest.mark.parametrize(("noise", "aim"), [(0.01, 0.85), (0.05, 0.74), (0.2, 0.6)])
def test_steps_are_planned_nearer_the_itl_target_the_better_they_are_predicted(noise, aim):
    cost = StepCostModel(0.008, 3e-5)
    worker = Worker(cost, cost, noise=noise)
    assert worker.step_cost.itl_budget_fraction == pytest.approx(0.6)
    times = [each for _ in range(100) for each in worker.read(4000)]
    assert statistics.median(each for each in times[-400:] if each > 0.015) == pytest.approx(aim * 0.03, rel=0.06)
    worker.slowdown = 1.4
    worker.step(0, 500)
    assert worker.step_cost.itl_budget_fraction < 0.7
