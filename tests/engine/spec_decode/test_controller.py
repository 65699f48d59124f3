"""The controller, alone and behind the real scheduler, on a runner whose costs and hits are set by the test."""

import itertools
import random

import pytest

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import Engine
from baton.engine.plan import DRAFT, StepResult, StepTimes
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.engine.spec_decode.controller import AcceptanceRate, DraftCostEstimator, DraftCosts, draft_lengths
from baton.engine.spec_decode.draft_contexts import MAX_CATCH_UP_TOKENS, ProposerLimits
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.protocol.job import Job
from baton.protocol.step_cost import StepCostModel

COSTS = DraftCosts(step=1, row=0.03, draft_pass=0.1, catch_up_token=0.005)
FREE_ROWS = 9  # More rows than this are bound by arithmetic.


def speed(costs, streams, rates, lengths):
    tokens = streams + sum(rate**depth for rate, k in zip(rates, lengths, strict=True) for depth in range(1, k + 1))
    return tokens / (costs.step + sum(lengths) * costs.row + max(lengths) * costs.draft_pass)


def test_the_lengths_are_nearly_the_best_of_all_and_never_worse_than_none():
    rng = random.Random(0)
    for _ in range(150):
        rates = [rng.random() for _ in range(rng.randint(1, 3))]
        costs, streams = DraftCosts(1, rng.random() / 4, rng.random() / 3), len(rates) + rng.randint(0, 2)
        lengths, promised = draft_lengths(costs, streams, rates, 4)
        best = max(speed(costs, streams, rates, each) for each in itertools.product(range(5), repeat=len(rates)))
        assert promised == pytest.approx(speed(costs, streams, rates, lengths))
        assert promised >= max(0.97 * best, streams / costs.step)


def test_only_the_first_rejected_token_counts_as_a_miss():
    one, many = AcceptanceRate(), AcceptanceRate()
    for _ in range(200):
        one.update(3, 4)
        many.update(3, 16)
    assert one.rate(0.75) == many.rate(0.75) == pytest.approx(0.75)


def test_the_cost_of_a_row_survives_drift_and_frozen_steps():
    estimator, rng = DraftCostEstimator(), random.Random(0)
    for step in range(200):
        estimator.costs(1, 0.5)
        drafts = rng.randint(0, 5)
        estimator.record_target(1, drafts, 1 + step / 400 + 0.04 * drafts + 30 * (step % 17 == 0))
    costs = estimator.costs(1, 0.5)
    assert (costs.step, costs.row) == pytest.approx((1.5, 0.04), rel=0.1)


class Timed(Engine):
    """No token repeats unless `repeats` says so. A proposer's draft token is right with the probability `hit_rate`."""

    def __init__(self, hit_rate=0.0, proposer=True, drafts=8, repeats=0):
        limits = ProposerLimits(drafts, 32, 2048) if proposer else None
        config = SchedulerConfig(16, 8192, 4096, 64, drafts)
        scheduler = Scheduler(PagePool(4096, False), config, b"", drafts=DraftScheduler(limits, adaptive=True))
        scheduler.step_cost = StepCostModel(COSTS.step, 1 / FREE_ROWS + COSTS.row)  # as start-up would measure it
        super().__init__(scheduler, self, lambda *_: None, clock=lambda: 0)
        self.hit_rate, self.repeats, self.seconds, self.read = hit_rate, repeats, 0.0, []
        self._rng, self._jobs = random.Random(0), itertools.count()

    def token(self, position):
        return position % self.repeats if self.repeats else position

    def launch(self, plan, hooks=None):
        result, requests = StepResult([]), plan.drafts.requests
        for each in plan.segments:
            end = each.start + len(each.tokens) + 1
            result.tokens.append(own := [self.token(at) for at in range(end - each.samples - each.drafts, end)])
            if each.tokens[-1] == DRAFT:
                result.drafts[each.sequence] = [it + (self._rng.random() >= self.hit_rate) for it in own[:-1]]
        rows, passes = sum(map(len, result.tokens)), max([max(each.count, 1) for each in requests], default=0)
        self.read.append(sum(len(each.tokens) for each in requests))
        draft = passes * COSTS.draft_pass + self.read[-1] * COSTS.catch_up_token
        result.times = StepTimes(draft, passes, max(COSTS.step, rows / FREE_ROWS) + (rows - 1) * COSTS.row)
        self.seconds += draft + result.times.target
        return lambda: result

    def speedup(self, streams=1, tokens=256, prompt=100):
        """Over the same answers without draft tokens."""
        began, prompt = self.seconds, [self.token(at) for at in range(prompt)]
        for _ in range(streams):
            self.scheduler.add(Job(id=str(next(self._jobs)), fingerprint="", prompt=prompt, max_tokens=tokens))
        while self.step():
            pass
        return tokens * (max(COSTS.step, streams / FREE_ROWS) + (streams - 1) * COSTS.row) / (self.seconds - began)


@pytest.mark.parametrize("hit_rate", [0.4, 0.75, 0.95])
def test_one_stream_gets_nearly_what_the_best_fixed_length_would_give(hit_rate):
    best = max(speed(COSTS, 1, [hit_rate], [length]) for length in range(9))
    assert Timed(hit_rate).speedup(tokens=1000) > 0.92 * best > 1


def test_drafts_that_miss_cost_under_3_percent_and_come_back_when_they_hit():
    engine = Timed(hit_rate=0)
    speedups = [engine.speedup() for _ in range(5)]
    assert speedups[0] > 0.95 and min(speedups[2:]) > 0.98
    engine.hit_rate = 0.8
    assert engine.speedup() > 1.5 and engine.speedup() > 1.9


@pytest.mark.parametrize(("proposer", "repeats"), [(True, 0), (False, 7)], ids=["a draft model", "prompt lookup"])
def test_a_large_batch_turns_drafts_down_and_one_stream_turns_them_up_again(proposer, repeats):
    engine = Timed(0.7, proposer, repeats=repeats)
    assert engine.speedup(streams=24) > 0.97
    if proposer:
        assert engine.scheduler.load().speculated_tokens < 0.1 * 24 * 256
    assert engine.speedup() > 1.5


def test_a_batch_beyond_the_slots_never_runs_the_proposer():
    engine = Timed(hit_rate=1)
    engine.speedup(streams=33, tokens=20, prompt=10)
    assert not any(engine.read)


def test_catching_up_adds_at_most_half_a_step_and_a_short_answer_gets_a_short_context():
    engine = Timed(hit_rate=0.8)
    assert engine.speedup(prompt=3000) > 1.7
    assert 500 < sum(engine.read) < 1500 and max(engine.read) <= min(0.5 / COSTS.catch_up_token, MAX_CATCH_UP_TOKENS)
    engine.read.clear()
    assert engine.speedup(prompt=3000, tokens=12) > 1.2 and sum(engine.read) < 40


def test_prompt_lookup_takes_over_where_it_is_right_since_it_costs_no_pass():
    engine = Timed(hit_rate=0.8, repeats=7)
    assert engine.speedup() > 5 and sum(map(bool, engine.read)) < 5
