"""Shrinking traces, and the search for goodput."""

import pytest

from baton_sim.planner.traces import TraceRequest
from benchmarks.loadgen import traces
from benchmarks.loadgen.client import Timing
from benchmarks.suites import goodput
from benchmarks.suites.goodput import GoodputSearch, Latency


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


def test_a_shifting_load_alternates_its_phases_at_one_request_a_second():
    found = traces.shifting(8, phases=4, prompt_heavy=(9, 1), answer_heavy=(1, 9))
    assert [request.tokens_in for request in found] == [9, 9, 1, 1, 9, 9, 1, 1]
    assert found == sorted(found) and (found[0].seconds, found[-1].seconds) == (0, 7)


@pytest.mark.parametrize(
    ("met", "rate"), [({2: 100, 4: 60}, 2.5), ({2: 90, 4: 0}, 2), ({2: 89}, 0), ({2: 95, 4: 95}, 4), ({1: 0, 2: 99}, 0)]
)
def test_goodput_is_where_nine_in_ten_stop_meeting_the_targets(met, rate):
    assert goodput.crossing(met) == rate


async def test_searches_go_up_or_down_and_share_their_servers_runs(monkeypatch):
    good, late, halting = Latency(10, 10), Latency(50, 10), Latency(10, 50)
    runs = {2: [good] * 10, 4: [good] * 8 + [late, halting], 8: [late] * 10, 16: [late] * 5 + [None] * 5}
    tried = []

    async def replay(client, requests, shrink, rate):
        tried.append((client, rate))
        return runs[rate] if client == "server" else [None]

    monkeypatch.setattr(goodput, "replay", replay)
    monkeypatch.setattr(goodput, "RATE_STEP", 2)
    searches = {
        "tight": GoodputSearch("server", good),
        "loose": GoodputSearch("server", Latency(50, 50)),
        "no": GoodputSearch("dead", good),
    }
    assert await goodput.search_in_turn(searches, [], 1, base_rate=4) == {"tight": 3, "loose": 9.6, "no": 0}
    assert [rate for client, rate in tried if client == "server"] == [4, 2, 8, 16]
    assert len(tried) == 4 + 1 - goodput.RATE_EXPONENTS.start
    assert (searches["tight"].first_step, searches["loose"].first_step) == (-1, 1)
