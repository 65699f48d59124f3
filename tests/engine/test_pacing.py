from types import SimpleNamespace

import pytest

from baton.core.job import Sampling
from baton.core.pace import Pace
from baton.engine.lookup import PromptLookup
from baton.engine.pacing import allowance, updated
from baton.engine.plan import Draw, Segment, StepPlan
from tests.support.scheduling import Bench

STREAM = Segment(0, 9, [1, 2, 3], [0], Draw(Sampling(), 0, 0), drafts=2)


@pytest.mark.parametrize("chunk", [1, 100])
def test_the_pace_converges_on_what_streams_and_prompt_tokens_each_cost(chunk):
    pace = Pace(1, 1)
    for _ in range(8000):
        pace = updated(pace, StepPlan([STREAM]), 0.02)
        pace = updated(pace, StepPlan([STREAM, Segment(1, 0, [1] * chunk, [1])]), 0.02 + 0.004 * chunk)
    assert (pace.step_seconds, pace.token_seconds) == pytest.approx((0.02, 0.004), rel=0.01)


def test_a_steps_allowance_is_seconds_for_streams_and_grows_with_tokens_and_context():
    def allowed(start, tokens):
        return allowance(Pace(0.02, 0.003), [StepPlan([Segment(0, start, [0] * tokens, [])])])

    assert 5 < allowed(100, 1) < 6
    assert allowed(0, 8000) > 20 * 8000 * 0.003
    assert allowed(100_000, 256) > 100 * allowed(0, 256)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_is_overdue_only_beyond_its_allowance_and_never_while_idle(monkeypatch, overlap):
    clock, seen = SimpleNamespace(now=0.0), []
    bench = Bench(batch=64, overlap=overlap, clock=lambda: clock.now)
    bench.scheduler.pace, run = Pace(0.01, 0.1), bench.runner._run

    def slowly(plan):
        for seconds in 100, 100:
            clock.now += seconds
            seen.append(bench.engine.overdue())
        return run(plan)

    monkeypatch.setattr(bench.runner, "_run", slowly)
    bench.add([1] * 64, 1)
    bench.finish()
    clock.now += 1e6
    assert [*seen, bench.engine.overdue()] == [False, True, False]


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4]),
        ([3, 4, 0, 1, 2, 3, 4, 5, 0xD800, 200_000, 8, 1, 2, 3, 4], [5, 0xD800, 200_000]),
    ],
)
def test_a_guess_follows_the_longest_match_and_goes_no_further_than_it_is_trusted(tokens, guess):
    assert PromptLookup(3).guess(tokens) == guess


def test_guesses_that_always_miss_become_rare():
    lookup, tokens, checked = PromptLookup(4), [7, 7, 7], 0
    for _ in range(1000):
        if lookup.guess(tokens):
            checked += 1
            lookup.learn(0)
        tokens.append(7)
    assert 30 < checked < 40


def test_the_short_tails_of_cache_hits_do_not_make_tokens_look_dear():
    pace = Pace(0.01, 3e-5)
    for tail in [1, 20] * 100:
        pace = updated(pace, StepPlan([Segment(0, 4096, [1] * tail, [1])]), 0.011)
    assert pace.token_seconds == pytest.approx(3e-5)
