import os
import subprocess
import sys
from collections import Counter

import pytest

from baton.engine.scheduler.scheduler import SchedulerConfig
from baton.protocol.job import Job
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.step_cost import StepCostModel
from baton_router.policy.disaggregation import RoutingConfig
from baton_sim.trials.client import ClientBehavior
from baton_sim.trials.faults import KINDS, Fault, Incident
from baton_sim.trials.scenario import PATIENT_SECONDS, Scenario, SimulatedRequest
from baton_sim.trials.trial import SHIFTING_SEEDS, run_trial
from baton_sim.workers.process import FINGERPRINT, WorkerConfig

SEEDS = 500


def test_every_promise_holds_through_every_kind_of_fault():
    tally = sum(map(run_trial, range(SEEDS)), Counter())

    happenings = ["committed rooms", "quarantined rooms", "pinned rooms", "late writes", "exits for quarantine"]
    happenings += ["exits for a change", "writes that were shut out", "recurrent states sent"]
    happenings += ["retractions", "requests: left", "requests: overloaded", "requests: unavailable"]
    happenings += [f"resumed: {cause}" for cause in ["lost", "transfer", "drain", "refused", "slow_reader"]]
    happenings += ["loads: host", "loads: redis", "loads given up", "layers behind a load", "void steps"]
    happenings += ["tier failures", "filled slots", "changed workers", "requests made anew"]
    happenings += ["steps behind accepted drafts", "steps behind rejected drafts"]
    happenings += ["masks behind a forward pass", "late masks", "jumps behind a step"]
    happenings += [f"change: {kind}" for kind in ["release", "resume", "update weights", "replace an adapter"]]
    happenings += [f"fault: {kind}" for kind in KINDS]
    assert [name for name in happenings if tally[name] < 5] == []
    assert tally["requests: finished"] > 3 * SEEDS


@pytest.mark.parametrize(
    "seeds", [SHIFTING_SEEDS[:20], pytest.param(SHIFTING_SEEDS, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_every_promise_holds_while_streams_are_lent_and_moved(seeds):
    tally = sum(map(run_trial, seeds), Counter())

    happenings = ["moves: abandoned", "faults in mid-move: prefill", "faults in mid-move: decode"]
    assert [name for name in happenings if tally[name] < len(seeds) // 25] == []
    happenings = ["lent requests", "moves: moved", "first steps on moved KV"]
    assert [name for name in happenings if tally[name] < len(seeds) // 4] == []


def test_a_partition_that_heals_slowly_is_not_held_against_a_request():
    kv_spec = KVCacheSpec(layers=1, kv_heads=1, head_size=1, page_size=2, dtype="float32")
    configs = [
        WorkerConfig(
            kv_spec=kv_spec,
            pages=64,
            limits=SchedulerConfig(2, 32, 16, 8),
            step_cost=StepCostModel(0.01, 0.001),
            prefix_cache=False,
        )
    ]
    job = Job(id="0", fingerprint=FINGERPRINT, prompt=[1, 2, 3, 4, 5], max_tokens=2)
    cuts = [Incident(0, True, [Fault("cut the pair", True, 0, 6)])] * 4  # each waits for the next attempt's WRITE
    roles, arrivals = {"prefill": configs, "decode": configs}, [SimulatedRequest(1, job, ClientBehavior())]
    tally = run_trial(0, scenario=Scenario(roles, RoutingConfig(always=True), PATIENT_SECONDS, arrivals, cuts, {}, []))
    assert tally["fault: cut the pair"] == 4 and tally["requests: finished"] == 1
    assert tally["resumed: transfer"] > 3 and not tally["requests: worker_lost"]


def test_a_prefill_worker_that_restarts_unnoticed_with_its_first_weights_fails_no_request():
    trace = []
    tally = run_trial(58819, trace.append)
    assert any("fingerprint is" in line for line in trace), "the seed no longer leads to the refusal"
    assert tally["requests: finished"] and not tally["requests: transfer_failed"]


def test_a_worker_with_too_few_pages_for_a_requests_forks_refuses_it_before_the_handover():
    """Its model has only sliding layers. A refusal after each handover would restart the time-out without end."""
    trace = []
    tally = run_trial(89564, trace.append)
    refusals = [line for line in trace if "a quarantine leaves" in line]
    assert refusals, "the seed no longer leads to the refusal"
    assert tally["requests: unavailable"] and not any("KVTransferred" in line for line in refusals)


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
