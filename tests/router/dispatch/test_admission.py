"""Admission, queue order and time-outs in a router."""

import sys

import pytest
from msgspec import structs

from baton.config.settings import QUEUE_TIMEOUT_SECONDS
from baton.protocol.job import Admitted, Failed, Tokens
from baton.protocol.output_queue import MAX_UNREAD_EVENTS
from baton.protocol.wire import MAX_WORKER_CHOICES, EngineLoad
from baton_router.dispatch import admission as module
from baton_router.dispatch.dispatcher import TICK_SECONDS
from tests.router.harness import TIMEOUT, UNREACHABLE, Router, failure, route_of


def work(router, seconds):
    """Every worker makes a step in each of these seconds."""
    for _ in range(seconds):
        for name, worker in router.workers.items():
            router.report(name, load=structs.replace(worker.status.load, steps=worker.status.load.steps + 1))
        router.wait(1)


def fill(router, **fields):
    """Return those that the workers have taken, and the first that they have not."""
    requests = [router.submit(n=128, **fields)]
    while route_of(requests[-1]):
        requests.append(router.submit(n=128, **fields))
    return requests[:-1], requests[-1]


def test_requests_wait_while_the_pool_makes_progress_and_no_longer():
    router = Router("d1", timeout=None)
    (queued, *_), held_back = fill(router)
    work(router, 3 * QUEUE_TIMEOUT_SECONDS)
    router.wait(QUEUE_TIMEOUT_SECONDS - 2)
    assert not failure(queued) and not failure(held_back)
    assert not router.dispatcher.timeout.check(queued.job, 0, router.now)
    router.wait(3)
    assert failure(queued).code == failure(held_back).code == "overloaded"
    assert router.dispatcher.timeout.check(queued.job, 0, router.now).code == "overloaded"


def test_a_deadline_that_the_user_set_holds_through_progress_and_is_named():
    router = Router("d1")
    request = router.submit()
    work(router, TIMEOUT)
    assert failure(request).code == "overloaded" and "routing.queueTimeoutSeconds" in failure(request).message


def test_after_a_long_queue_the_loss_of_the_last_worker_starts_a_whole_wait():
    router = Router("d1", timeout=None)
    (queued, *_), held_back = fill(router)
    work(router, 100)
    router.lose("d1")
    router.wait(QUEUE_TIMEOUT_SECONDS - 2)
    assert not failure(queued) and not failure(held_back)
    router.wait(3)
    assert failure(queued).code == failure(held_back).code == "unavailable"


@pytest.mark.parametrize("lack", ["prefill", "context", "handover"])
def test_the_progress_of_others_keeps_no_request_waiting_that_cannot_be_served(lack):
    router = Router("d1", *["p1"] * (lack != "prefill"), always=True, timeout=None)
    router.report("d1", context_tokens=2 if lack == "context" else 99)
    request = router.submit()
    for _ in range(QUEUE_TIMEOUT_SECONDS + 2):
        if route_of(request):
            router.emit(request, UNREACHABLE)
        work(router, 1)
    assert failure(request).code == "unavailable"


def test_a_loading_worker_holds_requests_unless_the_user_set_a_deadline():
    for timeout in None, TIMEOUT:
        router = Router(timeout=timeout)
        router.add("d1", ready=False, fingerprint="")
        request = router.submit()
        router.wait(2 * QUEUE_TIMEOUT_SECONDS)
        assert bool(failure(request)) == bool(timeout)


def test_a_pause_of_the_router_makes_no_request_late_and_no_worker_stale():
    router = Router("d1")
    request = router.submit()
    router.wait(1)
    router.now += 2 * TIMEOUT
    assert route_of(router.submit())
    router.dispatcher.tick(router.now)
    assert route_of(router.submit())
    router.wait(TIMEOUT - 2)
    assert not failure(request)
    router.wait(2)
    assert failure(request)


@pytest.mark.parametrize("flood", [{"request": "batch"}, {"tenant": "flooder", "priority": -9}])
def test_a_flood_leaves_capacity_on_a_worker_for_others(flood):
    router = Router("d1")
    taken, _ = fill(router, **flood)
    while route_of(router.submit(**flood)):
        pass
    assert 128 * len(taken) > 0.8 * MAX_WORKER_CHOICES and route_of(router.submit())


def test_freed_capacity_goes_to_the_waiting_request_with_the_best_priority():
    router = Router("d1")
    running, usual = fill(router)
    urgent = router.submit(n=128, priority=-1)
    router.dispatcher.cancel(running[0], 0)
    newcomer = router.submit()
    router.wait(TICK_SECONDS)
    assert route_of(urgent) and not route_of(usual) and not route_of(newcomer)


def test_a_full_router_refuses_the_flooder_and_of_its_requests_the_least_urgent(monkeypatch):
    monkeypatch.setattr(module, "MAX_OPEN_REQUESTS", 100)
    router = Router()
    early = router.submit(tenant="bystander", priority=9)
    flood = [router.submit(tenant="flooder") for _ in range(200)]
    kept = [request for request in flood if not failure(request)]
    urgent, late = router.submit(tenant="flooder", priority=-1), router.submit(tenant="bystander", priority=9)
    assert 90 < len(kept) < 100 and kept == flood[: len(kept)]
    assert [failure(each) and failure(each).code for each in (early, late, urgent, kept[-1])] == [
        *[None] * 3,
        "overloaded",
    ]


def test_a_flood_of_long_prompts_is_bounded_by_its_tokens_and_leaves_capacity_for_others():
    router, prompt = Router("d1"), [1] * 65536
    flood = [router.submit(prompt=prompt, tenant="flooder") for _ in range(600)]
    on_worker, held = sum(bool(route_of(each)) for each in flood), sum(not failure(each) for each in flood)
    assert 3 << 20 < on_worker * len(prompt) <= 4 << 20 and 24 << 20 < held * len(prompt) <= 32 << 20
    assert route_of(router.submit(prompt=prompt, tenant="bystander"))
    for each in flood:
        router.dispatcher.cancel(each, 0)
    router.wait(TICK_SECONDS)
    assert route_of(router.submit(prompt=prompt, tenant="flooder"))


def test_an_urgent_long_prompt_does_not_take_the_place_of_a_short_one(monkeypatch):
    monkeypatch.setattr(module, "MAX_OPEN_REQUESTS", 100)
    router = Router()
    kept = [each for each in (router.submit() for _ in range(100)) if not failure(each)]
    assert failure(router.submit(prompt=[1] * 65536, priority=-1)).code == "overloaded"
    assert not any(map(failure, kept))


def lines_run(action):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(before)
    return lines


@pytest.mark.parametrize("workers", [[], ["d1"]])
def test_an_arrival_and_a_tick_do_no_more_work_when_thousands_wait(workers):
    router, costs = Router(*workers), []
    if workers:
        fill(router)
    for count in 10, 2000:
        for _ in range(count):
            router.submit()
        costs.append(lines_run(lambda: (router.submit(n=128), router.wait(TICK_SECONDS))))
    assert costs[1] < 1.5 * costs[0]


def test_a_worker_that_joins_takes_the_newer_half_of_the_queue():
    router = Router("d1")
    stream, *queued = router.stream(), *(router.submit() for _ in range(10))
    router.report("d1", load=EngineLoad(running=1, waiting=10))
    router.add("d2")
    assert [route_of(each)[1] for each in (stream, *queued)] == ["d1"] * 6 + ["d2"] * 5
    assert not router.dispatcher.resumptions


@pytest.mark.parametrize("role", ["p", "d"])
def test_a_long_prompt_goes_to_the_busy_worker_that_holds_it(role):
    router = Router("d" if role == "p" else "p", always=True)
    router.add(f"{role}-small", context_tokens=8000)
    router.add(f"{role}-large", context_tokens=32000, load=EngineLoad(running=50, queued_tokens=10**6))
    assert f"{role}-large" in route_of(router.submit(prompt=[1] * 16000))
    assert f"{role}-small" in route_of(router.submit())


def test_an_answer_that_fills_a_small_worker_goes_on_where_there_is_a_longer_context():
    router = Router()
    router.add("d1", context_tokens=5)
    request = router.stream()
    router.add("d2", context_tokens=6)
    router.emit(request, Tokens([8], "length"))
    assert route_of(request) == (None, "d2")
    router.emit(request, Admitted(0), Tokens([9], "length"))
    assert list(request.events)[1:] == [Tokens([7]), Tokens([8]), Tokens([9], "length")]


def test_a_slow_readers_answer_is_finished_on_a_worker_that_is_about_to_change_its_weights():
    router = Router("d1")
    request = router.stream()
    router.emit(request, *[Tokens([7])] * MAX_UNREAD_EVENTS)
    router.report("d1", ready=False, paused=True)
    assert request.paused and not router.dispatcher.finish_streams("f", router.now)
    router.emit(request, Tokens([7]), Tokens([7], "stop"))
    assert router.dispatcher.finish_streams("f", router.now) and not isinstance(request.events[-1], Failed)
    assert request.job.finished
