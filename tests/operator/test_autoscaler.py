"""The autoscaler's decisions from single reports, and then in a simulated pool."""

import math
import random
from itertools import pairwise

import pytest
from msgspec import structs

from baton.config.spec import ROLES, PoolSpec
from baton.protocol.admin import AdminState
from baton.protocol.router_report import ConnectedWorker, RouterLoad, RouterReport
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, PageCounts, WorkerStatus
from baton_operator.autoscaler.policy import SAMPLE_SECONDS, Autoscaler
from baton_sim.planner.queueing_model import QueueingPool, TraceRequest, WorkerThroughput
from tests.operator.harness import pool

PATIENCE = 300
STREAMING = RouterLoad(open=40, streams=40, stream_tokens=4000)


def spec_of(least=0, most=50, **fields):
    sizes = {role: {"replicas": least, "maxReplicas": most} for role in ROLES}
    return PoolSpec.model_validate(pool(**sizes | fields)["spec"])


def worker(role, number=0, used=0, running=0, step=0.01, ready=True):
    pages = PageCounts(total=100, free=100 - used, in_use=used)
    load = EngineLoad(running=running, pages=pages, step_cost=StepCostModel(step, 0.001))
    known = {"fingerprint": "f", "idle_step_seconds": 0.01} if ready else {}
    return WorkerStatus(id=f"{role}-{number}", role=role, revision="", ready=ready, load=load, **known)


class Watched:
    def __init__(self, spec=None, prefill=1, decode=1):
        self.spec, self.counts, self.now = spec or spec_of(), {"prefill": prefill, "decode": decode}, 0.0
        self.autoscaler = Autoscaler(PATIENCE)

    def sees(self, seconds, demand, *workers, routers=1, complete=True):
        reports = [RouterReport(demand=demand, workers=[ConnectedWorker("", each) for each in workers])] * routers
        for _ in range(math.ceil(seconds / SAMPLE_SECONDS)):
            self.now += SAMPLE_SECONDS
            needs = self.autoscaler.observe(self.spec, self.counts, reports, complete, self.now)
            self.counts = {role: needs[role].clamp(count, self.spec, role) for role, count in self.counts.items()}
        return self.counts["prefill"], self.counts["decode"]


def test_a_queue_of_prompts_grows_prefill_although_it_fills_decodes_pages_too():
    demand = RouterLoad(
        open=90, unread_prompts=9, unread_tokens=9000, waiting_tokens=80_000, streams=1, stream_tokens=100
    )
    assert Watched().sees(120, demand, worker("prefill"), worker("decode", used=100, running=10)) == (3, 1)


@pytest.mark.parametrize("admitted", [1, 9])
def test_a_queue_of_prompts_grows_a_colocated_pool(admitted):
    watched = Watched(spec_of(prefill={"replicas": 0}), prefill=0)
    demand = RouterLoad(open=2000, unread_prompts=admitted, unread_tokens=admitted * 4000, waiting_tokens=8_000_000)
    assert watched.sees(120, demand, worker("decode", used=60, running=admitted)) == (0, 3)
    one = RouterLoad(open=1, unread_prompts=1, unread_tokens=100_000)
    assert watched.sees(9 * PATIENCE, one, *(worker("decode", number) for number in range(3)))[1] < 3


@pytest.mark.parametrize(("disaggregate", "count"), [("auto", 3), ("always", 1)])
def test_decode_grows_for_the_prompts_that_the_largest_prefill_would_leave_to_it(disaggregate, count):
    watched = Watched(spec_of(prefill={"replicas": 1}, routing={"disaggregate": disaggregate}))
    demand = RouterLoad(open=9, unread_prompts=9, unread_tokens=9000)
    assert watched.sees(120, demand, worker("prefill"), worker("decode", used=50, running=9)) == (1, count)


def test_full_pages_grow_decode_although_prompts_wait_for_them():
    demand = RouterLoad(open=90, waiting_tokens=80_000, streams=10, stream_tokens=9000)
    assert Watched().sees(120, demand, worker("prefill"), worker("decode", used=100, running=10)) == (1, 3)


@pytest.mark.parametrize(("target", "count"), [(None, 1), (5000, 1), (2000, 1), (1000, 2), (1, 3)])
def test_the_first_token_target_sets_how_long_a_queue_may_be(target, count):
    watched = Watched(spec_of(targets={"firstTokenMs": target}))
    demand = RouterLoad(open=5, unread_prompts=5, unread_tokens=900)
    assert watched.sees(200, demand, worker("prefill"), worker("decode"))[0] == count


def test_one_long_prompt_is_no_reason_for_a_second_worker():
    demand = RouterLoad(open=1, unread_prompts=1, unread_tokens=100_000)
    assert Watched().sees(60, demand, worker("prefill"), worker("decode")) == (1, 1)


@pytest.mark.parametrize(
    ("target", "count"), [(None, 1), (100, 1), (40, 2), (5, 1)], ids=["none", "met", "missed", "hopeless"]
)
def test_slow_steps_grow_decode_only_where_that_can_help(target, count):
    watched = Watched(spec_of(targets={"interTokenMs": target}))
    assert (
        watched.sees(200, STREAMING, worker("prefill"), worker("decode", used=10, running=40, step=0.045))[1] == count
    )


def test_a_lack_of_places_for_requests_grows_decode():
    watched = Watched(spec_of(decode={"maxReplicas": 9, "engine": {"maxRequests": 40}}))
    assert watched.sees(200, STREAMING, worker("prefill"), worker("decode", used=1, running=40))[1] == 2


def lender(number, streams, **load):
    return structs.replace(worker("prefill", number, running=streams, **load), streams=streams)


@pytest.mark.parametrize(
    ("fields", "load"),
    [
        ({}, {"used": 60}),
        ({"decode": {"maxReplicas": 9, "engine": {"maxRequests": 30}}}, {}),
        ({"targets": {"interTokenMs": 40}}, {"step": 0.026}),
    ],
    ids=["pages", "slots", "steps"],
)
def test_streams_on_prefill_workers_grow_decode_as_its_own_would(fields, load):
    def counts(*others):
        watched = Watched(spec_of(**fields), prefill=1)
        return watched.sees(200, STREAMING, worker("decode", running=20, **load), *others)

    assert counts(worker("prefill")) == (1, 1)
    assert counts(lender(0, 20, **load)) == counts(worker("prefill"), worker("decode", 1, running=20, **load)) == (1, 2)


def test_a_larger_and_faster_prefill_workers_streams_count_in_decodes_terms():
    def decodes(fields, **changes):
        large = structs.replace(lender(0, 40), idle_step_seconds=0.0025)
        large = structs.replace(large, load=structs.replace(large.load, **changes))
        return Watched(spec_of(**fields)).sees(200, STREAMING, large, worker("decode"))[1]

    assert decodes({}, pages=PageCounts(total=1000, free=850, in_use=150)) == 2
    assert decodes({"targets": {"interTokenMs": 40}}, step_cost=StepCostModel(0.011, 0.001)) == 2


def test_prompts_that_wait_behind_streams_do_not_grow_prefill():
    def prefills(delayed):
        demand = structs.replace(STREAMING, unread_prompts=9, unread_tokens=2000, delayed_tokens=delayed)
        return Watched().sees(200, demand, lender(0, 20), worker("decode", running=29))[0]

    assert (prefills(0), prefills(1000)) == (2, 1)


@pytest.mark.parametrize(("most", "settled"), [(50, (1, 6)), (2, (3, 2))])
def test_prefill_keeps_lent_workers_until_decode_has_grown_and_nothing_flaps(most, settled):
    """Streams need 420 pages. Decode takes 75 on each worker, and prefill the rest. Workers take a minute to start."""
    watched = Watched(spec_of(decode={"replicas": 0, "maxReplicas": most}), prefill=6)
    demand, history = RouterLoad(open=420, streams=420, stream_tokens=42_000), [(6, 1)] * 6
    for _ in range(200):
        prefills, decodes = history[-1][0], min(each[1] for each in history[-6:])
        own = min(75, 420 // decodes)
        rest = 420 - own * decodes
        lent = [min(100, max(0, rest - 100 * number)) for number in range(prefills)]
        assert sum(lent) == rest, "a worker was taken away that streams needed"
        workers = [worker("decode", number, own, own) for number in range(decodes)]
        workers += [lender(number, each, used=each) for number, each in enumerate(lent)]
        history.append(watched.sees(10, demand, *workers))

    assert history[-100:] == [settled] * 100
    assert all(after[0] <= before[0] for before, after in pairwise(history))
    assert watched.sees(2 * PATIENCE, RouterLoad(), worker("decode"), lender(0, 0)) == (0, 0)


def test_a_worker_that_two_routers_report_counts_once():
    assert Watched().sees(200, STREAMING, worker("prefill"), worker("decode", used=70, running=80), routers=2) == (1, 1)


def test_it_goes_up_within_seconds_down_after_the_stabilization_window_and_never_past_the_spec():
    watched, full = Watched(spec_of(2, 5), 2, 4), [worker("decode", number, 100, 10) for number in range(4)]
    calm = [worker("decode", number, 70, 10) for number in range(4)]
    assert watched.sees(120, STREAMING, worker("prefill"), *calm) == (2, 4)
    crowded = RouterLoad(open=99, waiting_tokens=9000, streams=40, stream_tokens=4000)
    assert (
        watched.sees(10, crowded, worker("prefill"), *full)
        == watched.sees(99, crowded, worker("prefill"), *full)
        == (2, 5)
    )
    assert watched.sees(PATIENCE - 10, RouterLoad(), worker("prefill"), worker("decode")) == (2, 5)
    assert watched.sees(20, RouterLoad(), worker("prefill"), worker("decode")) == (2, 2)


def test_an_idle_pool_sleeps_and_a_held_request_wakes_it():
    watched, idle = Watched(), (worker("prefill"), worker("decode"))
    assert watched.sees(PATIENCE - 10, RouterLoad(), *idle) == (1, 1)
    assert watched.sees(20, RouterLoad(arrivals=1), *idle) == (1, 1)  # it came and went between two samples
    assert watched.sees(PATIENCE, RouterLoad(arrivals=1), *idle) == (0, 0)
    assert watched.sees(SAMPLE_SECONDS, RouterLoad(arrivals=1, open=1)) == (1, 1)


def test_a_new_operator_or_router_wakes_nothing():
    watched = Watched(prefill=0, decode=0)
    assert watched.sees(10, RouterLoad(arrivals=500)) == (0, 0)
    assert watched.sees(2, RouterLoad(), routers=0) == watched.sees(10, RouterLoad(arrivals=500)) == (0, 0)


def test_workers_that_are_loading_stay_while_the_few_that_are_ready_are_swamped():
    loading = [worker("decode", number, ready=False) for number in range(2, 20)]
    full = [worker("decode", number, 100, 10) for number in range(2)]
    assert Watched(decode=20).sees(9 * PATIENCE, STREAMING, *full, *loading)[1] == 20


def test_of_two_operators_the_one_that_wants_fewer_gives_way():
    watched, workers = Watched(decode=9), [worker("decode", number, 30, 4) for number in range(9)]
    assert watched.sees(2 * PATIENCE, STREAMING, *workers)[1] == 4
    watched.counts["decode"] = 6
    assert watched.sees(5 * PATIENCE, STREAMING, *workers)[1] == 6
    assert watched.sees(2 * PATIENCE, STREAMING, *workers)[1] == 4


def test_nothing_shrinks_while_the_need_cannot_be_known():
    assert Watched(decode=7).sees(9 * PATIENCE, RouterLoad(), worker("decode"), complete=False)[1] == 7
    assert Watched(decode=7).sees(9 * PATIENCE, RouterLoad(), worker("decode", ready=False))[1] == 7
    assert Watched(decode=7).sees(9 * PATIENCE, RouterLoad(open=3))[1] == 7
    frozen = Watched(decode=7)
    frozen.sees(10, RouterLoad(), worker("decode"))
    frozen.now += 9 * PATIENCE
    assert frozen.sees(10, RouterLoad(), worker("decode"))[1] == 7


@pytest.mark.parametrize("seed", range(3))
def test_prefill_heavy_then_decode_heavy_then_steady_load_moves_the_right_role_and_then_nothing(seed):
    phases = [(4, 4000, 10), (4, 100, 1500), (4, 1000, 200)]  # requests a second, tokens in and out
    chance, length, requests, now = random.Random(seed), 2400, [], 0.0
    for number, (rate, prompt, answer) in enumerate(phases):
        while (now := now + chance.expovariate(rate)) < (number + 1) * length:
            requests.append(
                TraceRequest(now, round(prompt * chance.uniform(0.5, 1.5)), round(answer * chance.uniform(0.5, 1.5)))
            )
    spec = spec_of(1, targets={"firstTokenMs": 3000, "interTokenMs": 50})
    simulated = QueueingPool(spec, WorkerThroughput(3000, 0.02, 0.06, 40_000, 120), PATIENCE, dict.fromkeys(ROLES, 1))
    changes = simulated.run(requests, 3 * length).changes

    def grown(phase):
        counts = {role: [(0, 1)] + [(when, count) for when, each, count in changes if each == role] for role in ROLES}
        return {
            role
            for role in ROLES
            for (_, before), (when, after) in pairwise(counts[role])
            if when // length == phase and after > before
        }

    assert [grown(0), grown(1)] == [{"prefill"}, {"decode"}]
    assert not [change for change in changes if change[0] > 2.5 * length]


def test_a_backlog_of_embeddings_grows_decode_alone():
    demand = RouterLoad(open=50, input_jobs=50, input_tokens=50_000)
    assert Watched().sees(120, demand, worker("prefill"), worker("decode")) == (1, 3)


def test_a_pool_whose_memory_is_released_does_not_sleep():
    released = [structs.replace(worker(role), ready=False, state=AdminState(1, ("weights",))) for role in ROLES]
    assert Watched(decode=2).sees(2 * PATIENCE, RouterLoad(), *released) == (1, 2)
