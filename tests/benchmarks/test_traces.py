"""Shrinking traces, and the search for goodput."""

from baton_sim.planner.traces import TraceRequest
from benchmarks.loadgen import traces
from benchmarks.loadgen.client import Timing
from benchmarks.suites import goodput
from benchmarks.suites.goodput import Latency


def test_excerpt_spreads_a_tick_and_has_one_request_a_second():
    requests = [
        TraceRequest(10, 160, 32),
        TraceRequest(10, 8, 8),
        TraceRequest(12, 9000, 64),
        TraceRequest(16, 32, 16),
        TraceRequest(99, 1, 1),
    ]
    found = traces.excerpt(requests, count=4, shrink=16, max_prompt=100)
    assert found == [TraceRequest(0, 10, 2), TraceRequest(0.5, 1, 1), TraceRequest(1, 100, 4), TraceRequest(3, 2, 1)]


def test_prompts_share_what_their_hash_ids_share_but_only_within_a_replay():
    requests = [TraceRequest(0, 70, 1, (0, 1, 2)), TraceRequest(1, 90, 1, (0, 1, 3)), TraceRequest(2, 20, 1)]
    first, second, third = traces.prompts(requests, shrink=16)
    assert [len(first), len(second), len(third)] == [70, 90, 20]
    assert first[:64] == second[:64] and first[64:70] != second[64:70]
    assert traces.prompts(requests, shrink=16)[0][:16] != first[:16]


def test_latency_runs_from_when_a_request_was_due_and_takes_the_highest_itl():
    assert goodput.latency(Timing(2, [3, 4, 9, 10]), due=1) == (2000, 5000)


async def test_goodput_is_the_highest_rate_at_which_nine_in_ten_meet_both_targets(monkeypatch):
    good, late, halting = Latency(10, 10), Latency(50, 10), Latency(10, 50)
    runs = {4: [good] * 8 + [late, halting], 3: [good] * 8 + [late, None], 2: [good] * 9 + [None]}

    async def replay(client, requests, shrink, rate):
        return runs[rate]  # the lowest rate is not needed

    monkeypatch.setattr(goodput, "replay", replay)
    plan = goodput.Plan(10, 1, 1, rates=[1, 2, 3, 4], tight=(10, 10), loose=(50, 50))
    samples = await goodput.descend(None, [], plan, "x", {"tight": good, "loose": Latency(50, 50)})
    assert (samples["tight: x", "goodput"], samples["loose: x", "goodput"]) == ([2], [4])
    assert samples["tight: x", "% met at 4/s"] == samples["tight: x", "% met at 3/s"] == [80]
