"""The simulated pool against estimates by hand, and the search against trying every layout."""

from collections import Counter
from functools import partial
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.utils.errors import BatonError
from baton_sim.planner.evaluate import Latencies, LayoutEvaluation, evaluate_layout
from baton_sim.planner.profile import RecurrentState
from baton_sim.planner.replay import PoolLayout, Replay
from baton_sim.planner.search import Planner
from baton_sim.planner.traces import TraceRequest
from baton_sim.planner.workload import LatencyEstimator, Workload, busiest, steady
from tests.sim.planner.synthetic_profile import pool, profile_of

PAIR = PoolLayout(1, 1, "always")


def first_tokens(layout, requests, spec=None, **changes):
    timings = Replay(spec or pool(), profile_of(**changes), layout, requests).run()
    assert [len(each.tokens) for each in timings] == [each.tokens_out for each in requests]
    return [each.tokens[0] - each.sent for each in timings]


def near(*seconds):
    return pytest.approx(seconds, abs=0.005)  # a few messages


@pytest.mark.parametrize("gpus", [0, 1])
def test_prompts_queue_for_one_prefill_worker_and_not_for_two(gpus):
    requests = [TraceRequest(0, 501, 1), TraceRequest(0.1, 501, 1), TraceRequest(10**6, 501, 1)]
    first, second, last = first_tokens(PAIR, requests, pool(prefill={"engine": {"maxBatchTokens": 100}}), gpus=gpus)
    assert [first, second, last] == near(0.51, 0.91, 0.51)
    assert first_tokens(PAIR._replace(prefill=2), requests, gpus=gpus) == near(0.51, 0.51, 0.51)


def test_a_slow_link_delays_the_first_token_but_runs_beside_the_layers():
    # 256 tokens of 1 KiB take a second, and the first quarter of the layers is ready after 64 ms.
    assert first_tokens(PAIR, [TraceRequest(0, 257, 1)], write_bytes_per_second=1 << 18) == near(1.074)


def test_a_prompt_stalls_a_colocated_stream_by_its_chunk_and_a_split_one_not_at_all():
    def max_itl(layout, inter_token_ms=None):
        requests = [TraceRequest(0, 10, 200), TraceRequest(0.5, 1000, 1)]
        timings = Replay(pool(None, inter_token_ms), profile_of(), layout, requests).run()
        return Latencies.of(timings[:1]).max_itl

    assert [*map(max_itl, [PoolLayout(0, 1), PoolLayout(0, 1, chunk=32), PAIR])] == near(0.256, 0.032, 0.01)
    assert 0.06 < round(max_itl(PoolLayout(0, 1), 100), 9) <= 0.085  # The real pacing aims higher as it proves right.


def test_the_router_finds_a_cached_prefix_among_the_workers():
    requests = [
        TraceRequest(0, 1024, 1, (1, 2)),
        TraceRequest(5, 1024, 1, (3, 4)),
        TraceRequest(10, 1124, 1, (3, 4, 5)),
    ]
    assert first_tokens(PoolLayout(0, 3), [*requests, TraceRequest(15, 1024, 1, (3,))]) == near(
        1.024, 1.024, 0.1, 0.512
    )


def test_requests_wait_for_pages_and_time_out():
    spec, requests = pool(routing={"queueTimeoutSeconds": 5}), [TraceRequest(0, 500, 300)] * 3
    replay = Replay(spec, profile_of(kv_tokens=1000), PoolLayout(0, 1), requests)
    assert [len(each.tokens) for each in replay.run()] == [300, 300, 0]
    assert replay.misses == Counter(unadmitted=2)


@pytest.mark.parametrize(("windows", "answered"), [((0,), 1), ((0, 64, 64, 64), 3)])
def test_sliding_layers_let_more_requests_share_the_pool(windows, answered):
    spec, requests = pool(routing={"queueTimeoutSeconds": 5}), [TraceRequest(at, 900, 700) for at in range(3)]
    profile = profile_of(kv_tokens=1700, sliding_windows=windows)
    assert sum(len(each.tokens) == 700 for each in Replay(spec, profile, PoolLayout(0, 1), requests).run()) == answered


@pytest.mark.parametrize(("windows", "tokens"), [((0,), 4000), ((0, 64, 64, 64), 1000 + 3 * 80 / 4)])
def test_a_handover_sends_only_the_last_window_of_sliding_layers(windows, tokens):
    def ttft(bytes_per_second):
        profile = profile_of(sliding_windows=windows, write_bytes_per_second=bytes_per_second, chunks={1: 1e-6})
        return Replay(pool(None, None), profile, PAIR, [TraceRequest(0, 4001, 1)]).run()[0].ttft

    assert ttft(1_024_000) - ttft(1e12) == pytest.approx(tokens / 1000, rel=0.03)


def test_a_handover_includes_the_recurrent_state():
    def ttft(bytes_per_second):
        state = RecurrentState(slots=4, bytes=2_048_000)
        profile = profile_of(recurrent_state=state, write_bytes_per_second=bytes_per_second, chunks={1: 1e-6})
        return Replay(pool(None, None), profile, PAIR, [TraceRequest(0, 1001, 1)]).run()[0].ttft

    assert ttft(1_024_000) - ttft(1e12) == pytest.approx(1 + 2, rel=0.03)


@pytest.mark.parametrize(("slots", "answered"), [(1, 1), (3, 3)])
def test_state_slots_bound_the_requests_that_run(slots, answered):
    spec, requests = pool(routing={"queueTimeoutSeconds": 5}), [TraceRequest(at, 900, 700) for at in range(3)]
    timings = Replay(spec, profile_of(recurrent_state=RecurrentState(slots, 1024)), PoolLayout(0, 1), requests).run()
    assert sum(len(each.tokens) == 700 for each in timings) == answered


@pytest.mark.parametrize(("late", "meets"), [(2, True), (3, False)])
def test_nine_in_ten_must_meet_the_targets(late, meets):
    requests = [TraceRequest(10 * at, 1100 if at < late else 100, 2) for at in range(20)]
    evaluation = evaluate_layout(pool(), profile_of(), Workload(requests, range(20)), PoolLayout(0, 1))
    assert (evaluation.meets, evaluation.misses) == (meets, Counter(late=late))


def test_a_queue_that_keeps_growing_does_not_meet_a_target_that_it_has_yet_to_pass():
    requests = [TraceRequest(at / 10.5, 101, 1) for at in range(120)]
    evaluations = [
        evaluate_layout(pool(), profile_of(), Workload(requests, range(120), each), PAIR) for each in (False, True)
    ]
    assert [(each.met_share, each.meets) for each in evaluations] == [(1, True), (1, False)]


def test_a_steady_load_has_its_rate_and_lasts_long_enough():
    workload = steady(200, 100, 50, LatencyEstimator(pool(), profile_of()))
    assert workload.seconds == pytest.approx(5.5, rel=0.05) and len(workload.measured) == 1100
    assert workload.measured.start >= 100  # which run at once
    with pytest.raises(BatonError, match="have 4097 tokens, and a worker holds 4096"):
        steady(1, 4000, 97, LatencyEstimator(pool(), profile_of()))
    with pytest.raises(BatonError, match="lower --rate"):
        steady(50_000, 100, 50, LatencyEstimator(pool(), profile_of()))


def test_a_trace_is_measured_where_it_brings_most_work():
    trace = [TraceRequest(at, 900 if 2000 <= at < 2300 else 5000 if at < 7 else 10, 1) for at in range(5000)]
    workload = busiest(trace, 2, LatencyEstimator(pool(), profile_of()))
    assert Counter(workload.requests[at].tokens_in for at in workload.measured)[900] == 300
    assert (workload.too_long, workload.seconds) == (7, pytest.approx(200, rel=0.01))
    with pytest.raises(BatonError, match="7 of the trace's 20 prompts are too long"):
        busiest(trace[:20], None, LatencyEstimator(pool(), profile_of()))


def test_a_trace_that_shifts_is_also_measured_at_each_roles_own_peak():
    trace = [TraceRequest(at / 4, *((900, 1) if at < 2000 else (10, 900))) for at in range(4000)]
    workload = busiest(trace, None, LatencyEstimator(pool(), profile_of()))
    lengths = [{it.requests[at][1:3] for at in it.measured} for it in workload.stretches]
    assert (list(workload.peaks), lengths) == (["decode"], [{(900, 1)}, {(10, 900)}])
    assert not busiest(trace[:2000], None, LatencyEstimator(pool(), profile_of())).peaks


@pytest.mark.slow
def test_elastic_roles_need_fewer_workers_than_a_fixed_split_if_the_load_shifts():
    """Prompts need two workers, and then answers need three workers' slots."""
    role = {"engine": {"maxRequests": 4}}
    spec, profile = pool(700, 25, prefill=role, decode=role), profile_of()
    answers = Workload([TraceRequest(at / 8, 5, 125) for at in range(30)], range(30))
    workload = Workload([TraceRequest(at / 8, 201, 2) for at in range(40)], range(40), peaks={"decode": answers})
    planner = Planner(spec, profile, workload, partial(evaluate_layout, spec, profile, workload))

    assert planner.split() is planner.best("Elastic roles")
    assert planner.best("Fixed split").layout == PoolLayout(2, 3, "always")
    assert (layout := planner.best("Elastic roles").layout).cost(profile) == 3
    assert not evaluate_layout(spec, profile, workload, layout._replace(elastic=False)).meets


@settings(max_examples=40)
@given(st.integers(1, 30), st.integers(1, 30), st.lists(st.integers(1, 70), min_size=5, max_size=5))
def test_the_searches_find_the_least_that_would_do_from_any_guess(prefill, decode, colocated):
    spec, profile = pool(), profile_of()
    estimator = LatencyEstimator(spec, profile)
    needs, workload = dict(zip(estimator.chunks(), colocated, strict=False)), steady(60, 200, 20, estimator)

    def judge(layout):
        late = 0 < layout.prefill < prefill
        stalled = layout.decode < (decode if layout.prefill else needs[layout.chunk])
        latencies = None if late or stalled else Latencies(0, 0, 0, 0, 0)
        return LayoutEvaluation(layout, 10, Counter(late=2 * late, stalled=2 * stalled), latencies)

    planner = Planner(spec, profile, workload, judge)
    assert planner.split().layout[:2] == (prefill, decode)
    best = planner.colocated()
    assert best.layout.decode == needs[best.layout.chunk] == min(needs.values()) if best else min(needs.values()) > 60
    assert len(planner.evaluations) < 100  # of thousands


def test_no_cheaper_layout_than_the_searchs_meets_the_targets():
    spec, profile = pool(700, 25), profile_of()
    workload = Workload([TraceRequest(at / 8, 200 + at % 3 * 50, 12) for at in range(60)], range(60))

    def judge(layout):
        return evaluate_layout(spec, profile, workload, layout)

    planner = Planner(spec, profile, workload, judge)
    split, colocated = planner.split().layout, planner.colocated().layout
    cheaper = [PoolLayout(0, colocated.decode - 1, chunk=chunk) for chunk in (8, 16, 32, 64, 128, 256)]
    size = split.cost(profile) - 1
    cheaper += [PoolLayout(count, size - count, mode) for count, mode in product(range(1, size), ["auto", "always"])]
    assert size > 1 and not any(judge(each).meets for each in cheaper)
