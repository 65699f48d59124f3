"""The elastic benchmark's search, and its way of simulating a group of requests as one."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_sim.planner.profile import ProfiledCosts
from baton_sim.planner.replay import PoolLayout
from benchmarks.elastic.__main__ import KINDS, comparison, search
from benchmarks.elastic.goodput import Outcome, best_layout, simulate
from benchmarks.elastic.scenario import H100, WORKERS, Scenario, worker_seconds


@settings(max_examples=50)
@given(st.lists(st.integers(-60, 20), min_size=1, max_size=9), st.integers(-60, 20))
def test_the_search_finds_the_best_layout_from_any_guess(levels, guess):
    layouts = [PoolLayout(each, 1) for each in range(len(levels))]
    best, level = best_layout(layouts, lambda layout, level: level <= levels[layout.prefill], guess)
    assert level == levels[best.prefill] == max(levels)


def test_the_comparison_names_each_kinds_best_layout_and_says_which_targets_are_missed():
    def run(scenario, layout, load):
        best = {"Elastic roles": 0.9, "Fixed split": 0.5, "Colocated": 0.8}[layout.kind]
        highest = best if layout.prefill == 3 or layout.chunk == 256 else 0.3
        return Outcome(Counter(all=10), Counter({("all", "late"): 1 + (load > highest)}), {})

    scenarios = [Scenario(8, seed) for seed in range(2)]
    said = comparison(scenarios, {kind: search(scenarios, kind, run) for kind in KINDS})

    assert said.count("3 + 13") == 4 and said.count("chunks of 256") == 2
    assert "Over fixed split: 1.81, which meets" in said and "Over colocated: 1.13, which MISSES" in said


@pytest.mark.parametrize("group", [1, 4, 8])
@pytest.mark.parametrize(("streams", "context", "ms"), [(64, 2048, 11.97), (256, 512, 14.31)])
def test_a_groups_step_takes_as_long_as_its_members_did_on_an_h100(group, streams, context, ms):
    worker = Scenario(group, 0).profile.decode
    assert 1000 * ProfiledCosts(worker).step(streams // group, streams // group * context) == pytest.approx(
        ms, rel=0.01
    )
    assert worker.kv_tokens * worker.kv_bytes_per_token == H100.kv_tokens * H100.kv_bytes_per_token


def test_each_phase_brings_the_stated_load():
    traffic = Scenario(1, 0).traffic(0.5)
    for phase in "prefill-heavy", "decode-heavy":
        own = [each for each, name in zip(traffic.requests, traffic.phases, strict=True) if name == phase]
        work = sum(worker_seconds(each.tokens_in, each.tokens_out) for each in own)
        assert work / 15 / WORKERS == pytest.approx(0.5, rel=0.1)


@pytest.mark.slow
def test_elastic_roles_carry_a_shifting_load_that_the_same_workers_cannot_as_a_fixed_split():
    fixed, elastic = (simulate(Scenario(8, 0), PoolLayout(12, 4, mode), 0.5) for mode in ("always", "auto"))
    assert not fixed.meets and not fixed.counts["lent"]
    assert elastic.meets and elastic.counts["lent"]
