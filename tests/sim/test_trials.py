import os
import subprocess
import sys
from collections import Counter

from baton_sim.faults import KINDS
from baton_sim.trial import run_trial

SEEDS = 500


def test_every_promise_holds_through_every_kind_of_fault():
    tally = sum(map(run_trial, range(SEEDS)), Counter())

    happenings = ["committed rooms", "quarantined rooms", "pinned rooms", "late writes", "exits for quarantine"]
    happenings += ["retractions", "requests: left", "requests: overloaded", "requests: unavailable"]
    happenings += [f"resumed: {cause}" for cause in ["lost", "transfer", "drain", "refused", "slow_reader"]]
    happenings += [f"fault: {kind}" for kind in KINDS]
    assert [name for name in happenings if tally[name] < 5] == []
    assert tally["requests: finished"] > 3 * SEEDS


def test_a_partition_that_heals_slowly_is_not_held_against_a_request():
    tally = run_trial(66573)
    assert tally["resumed: transfer"] > 3 and not tally["requests: worker_lost"]


def test_a_seed_replays_event_for_event_in_any_process():
    def replay(seed, hash_seed):
        command = [sys.executable, "-m", "benchmarks.simulation", "--replay", str(seed)]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed}, text=True).splitlines()

    traces = {seed: [] for seed in range(20)}
    for seed, trace in traces.items():
        run_trial(seed, trace.append)
    longest = max(traces, key=lambda seed: len(traces[seed]))

    assert len(traces[longest]) > 1000
    assert replay(longest, "1") == replay(longest, "2") == traces[longest]
