import re
from collections import Counter

import pytest

from baton_sim.planner.queueing_model import WorkerThroughput
from baton_sim.planner.traces import TraceRequest
from benchmarks import autoscaling, pools
from tests.support.tools import tool

CASE = autoscaling.Case(
    "test", WorkerThroughput(1000, 0.01, 0.02, 100_000, 120), first_token_ms=1500, inter_token_ms=50
)


def test_a_day_swings_fourfold():
    trace = [TraceRequest(1000 + second, 10, 1) for second in range(0, 600, 4)]
    hours = Counter(int(each.seconds // 3600) for each in autoscaling.day_of(trace, evened=False))
    assert len(hours) == 24 and hours[0] == pytest.approx(900, rel=0.03) and hours[12] == pytest.approx(3600, rel=0.03)


def test_the_simulated_pool_agrees_with_sums_by_hand():
    requests = [TraceRequest(number / 4, 900, 100) for number in range(400)]  # work for 3.6 prefill workers
    assert autoscaling.smallest_pool(CASE, requests) == {"prefill": 4, "decode": 1}
    enough, short = (
        autoscaling.simulate(CASE, iter(requests), 100, {"prefill": count, "decode": 1}, False) for count in (4, 3)
    )
    assert (enough.met, enough.requests, enough.worker_seconds) == (400, 400, 500)
    assert short.met == 12  # every three requests wait 0.15 s more, and 0.59 s are to spare


def test_a_stream_with_one_slow_step_is_not_in_time():
    case = autoscaling.Case(
        "test", WorkerThroughput(1e9, 0.01, 0.11, 1000, 120), first_token_ms=1000, inter_token_ms=50
    )
    requests = [TraceRequest(0, 100, 200), TraceRequest(1, 300, 2), TraceRequest(20, 100, 200)]
    assert autoscaling.simulate(case, iter(requests), 30, {"prefill": 1, "decode": 1}, False).met == 1


@pytest.mark.slow
def test_the_operators_benchmark_sees_pools_through(monkeypatch, capsys):
    monkeypatch.setattr(pools, "QUIET_SECONDS", 3)
    monkeypatch.setattr(pools, "_tool", tool)
    pools.main(["--pools", "2"])
    assert re.search(r"2 pools complete.*: 0 writes.*An edit.*memory: \d+ MB", capsys.readouterr().out, re.DOTALL)
