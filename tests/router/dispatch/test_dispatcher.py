"""The router's decisions, one at a time. The simulator tries them together."""

import itertools

import pytest

from baton.protocol.job import Admitted, Failed, KVTransferred, Tokens
from baton.protocol.output_queue import MAX_UNREAD_EVENTS
from baton.protocol.wire import EngineLoad
from baton.utils.queue_time import QueueTimeTracker
from baton_router.dispatch import queue_timeout
from baton_router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from baton_router.dispatch.request import MAX_CONSECUTIVE_LOSSES, MAX_FAILED_ATTEMPTS
from baton_router.policy.disaggregation import RoutingConfig
from baton_router.workers.state import STALE_TICKS
from tests.router.harness import REFUSED, TIMEOUT, UNREACHABLE, Router, failure, route_of


def test_a_lost_workers_stream_goes_on_from_its_record_and_is_admitted_once():
    router = Router("d1", "d2")
    request = router.stream(n=3)
    router.emit(request, Tokens([8], "stop", choice=1), Tokens([9], choice=2))
    lost, first_id = request.attempt, router.jobs("d1")[0].id
    router.lose("d1")

    [job] = router.jobs("d2")
    assert (job.choices, job.ended) == ([[7], [8], [9]], [1]) and job.id != first_id
    router.dispatcher.on_event(lost.decode, lost.call, Tokens([6]), router.now)
    router.emit(request, Admitted(16), Tokens([5], "length"), Tokens([4], "length", choice=2))
    assert [getattr(event, "tokens", None) for event in request.events] == [None, [7], [8], [9], [5], [4]]
    assert not router.jobs("d2")


def test_a_choice_that_a_stop_string_ended_is_ended_on_the_worker_too():
    router = Router("d1")
    request = router.stream(n=2)
    request.job.end(0)
    router.emit(request, Tokens([8]), Tokens([9], choice=1))
    assert router.workers["d1"].sender.ended_choices == [0] and request.job.choices == [[7], [9]]


def test_a_stream_waits_for_a_worker_to_return_until_a_deadline_that_starts_at_the_loss():
    router = Router("d1")
    request = router.stream()
    router.wait(5 * TIMEOUT)
    router.lose("d1")
    router.wait(TIMEOUT - 1)
    router.add("d2", fingerprint="other weights")
    assert not route_of(request)
    router.add("d3")
    assert route_of(request) == (None, "d3")
    router.wait(5 * TIMEOUT)  # in that worker's queue
    router.lose("d3")
    assert not failure(request)
    router.wait(TIMEOUT)
    assert failure(request).code == "unavailable"


def test_a_request_that_no_worker_admits_is_refused_at_its_first_deadline():
    router = Router("d1", "d2")
    request = router.submit()
    router.wait(TIMEOUT - 1)
    router.lose("d1")
    router.wait(1)
    assert failure(request).code == "overloaded" and not router.jobs("d2")


def test_a_stream_needs_no_prefill_worker_though_a_new_prompt_does():
    router = Router("p1", "d1", "d2", always=True)
    stream = router.stream()
    router.lose("p1")
    new = router.submit()
    router.lose("d1")
    assert route_of(stream) == (None, "d2") and not route_of(new)
    router.wait(TIMEOUT)
    assert "No prefill worker" in failure(new).message


def test_a_request_that_kills_its_workers_fails_and_its_neighbour_does_not():
    router = Router("d0")
    poison, neighbour = router.stream(), router.stream()
    for number in range(1, MAX_CONSECUTIVE_LOSSES + 1):
        for request in (poison, neighbour):
            if route_of(request):
                router.emit(request, Admitted(0))
        router.lose(poison.route[1])
        router.add(f"d{number}")
    assert failure(poison).code == "worker_lost"
    assert route_of(neighbour) == (None, f"d{MAX_CONSECUTIVE_LOSSES}") and not failure(neighbour)


def test_progress_between_losses_allows_more_attempts_up_to_the_limit():
    router = Router("d0")
    request = router.stream()
    for number in range(MAX_FAILED_ATTEMPTS):
        assert not failure(request)
        router.emit(request, Admitted(0), Tokens([7]))
        router.lose(f"d{number}")
        router.add(f"d{number + 1}")
    assert "too many workers" in failure(request).message


def test_workers_that_die_together_count_as_one_loss():
    router = Router(*(f"d{number}" for number in range(MAX_CONSECUTIVE_LOSSES + 2)))
    request = router.stream()
    for _ in range(MAX_CONSECUTIVE_LOSSES + 1):
        router.lose(request.route[1])
    assert route_of(request) and not failure(request)


@pytest.mark.parametrize("computed", [False, True])
def test_a_lost_prefill_counts_against_a_request_only_if_it_had_begun_to_compute_it(computed):
    router = Router("p", "d", always=True)
    request = router.submit()
    for _ in range(MAX_CONSECUTIVE_LOSSES):
        while not route_of(request):
            router.wait(TICK_SECONDS)
        router.emit(request, *[Admitted(0)] * computed, role="prefill")
        router.emit(request, Admitted(0), Failed("worker_lost", "The prefill worker was lost."))
    assert bool(failure(request)) == computed


def test_a_stuck_worker_loses_its_streams_and_a_silent_one_gets_no_more():
    router = Router("d1", "d2", "d3")
    request = router.stream()
    for _ in range(STALE_TICKS + 2):
        router.now += TICK_SECONDS
        router.report("d3")
        router.dispatcher.tick(router.now)
    router.report("d1", stuck=True, ready=False)
    assert route_of(request) == (None, "d3")


def test_a_draining_worker_keeps_a_stream_until_it_has_somewhere_to_go():
    router = Router("d1")
    request = router.stream()
    router.report("d1", ready=False)
    router.wait(1)
    assert route_of(request) == (None, "d1")
    router.add("d2")
    assert route_of(request) == (None, "d2") and not router.jobs("d1") and not request.failed_attempts


def test_a_draining_prefill_worker_finishes_the_prefills_that_it_has_begun():
    router = Router("p1", "d1", always=True)
    begun, queued = router.submit(), router.submit()
    router.emit(begun, Admitted(0), role="prefill")
    router.add("p2")
    router.report("p1", ready=False)
    assert (route_of(begun), route_of(queued)) == (("p1", "d1"), ("p2", "d1"))


def test_the_circuit_breaker_opens_for_a_failed_pair_and_then_lets_one_request_probe():
    router = Router("p1", "d1", always=True)
    requests = [router.submit() for _ in range(3)]
    for request in requests:
        router.emit(request, UNREACHABLE)
    assert not any(map(route_of, requests))
    router.wait(1)
    assert list(map(route_of, requests)) == [("p1", "d1"), None, None]
    router.emit(requests[0], UNREACHABLE)
    router.wait(1)
    assert not any(map(route_of, requests))
    router.wait(1)
    router.emit(requests[0], KVTransferred("tcp", 1, 0))
    router.wait(TICK_SECONDS)
    assert all(map(route_of, requests))


def test_both_workers_of_a_failed_pair_serve_with_others():
    router = Router("p1", "p2", "d1", "d2", always=True)
    router.emit(router.submit(), UNREACHABLE)
    prefills, decodes = zip(*(routes := {route_of(router.submit()) for _ in range(8)}), strict=True)
    assert ("p1", "d1") not in routes and "p1" in prefills and "d1" in decodes


@pytest.mark.parametrize("lasting", [False, True])
def test_the_only_pairs_failure_reaches_the_client(lasting):
    router = Router("p1", "d1", always=True)
    request = router.submit()
    for _ in range(2 if lasting else TIMEOUT):
        if route_of(request):
            router.emit(request, REFUSED if lasting else UNREACHABLE)
        router.wait(1)
    assert failure(request).code == ("transfer_failed" if lasting else "unavailable")
    assert UNREACHABLE.message in failure(request).message


def test_once_a_pair_is_known_to_be_incompatible_a_new_request_fails_at_once():
    router = Router("p1", "d1", always=True)
    first = router.submit()
    router.emit(first, REFUSED)
    router.wait(1)
    router.emit(first, REFUSED)
    assert failure(first).code == failure(router.submit()).code == "transfer_failed"


@pytest.mark.parametrize("late_status", [False, True])
def test_a_refusal_by_a_new_process_at_a_lost_prefill_workers_address_fails_no_request(late_status):
    router = Router("p1", "d1", always=True)
    request, lost = router.submit(), router.workers.pop("p1")  # It sends no more statuses.
    router.emit(request, REFUSED)
    if late_status:  # which it had sent before it died
        router.dispatcher.on_status(lost, lost.status, router.now + TICK_SECONDS)
    newcomer = router.submit()
    for _ in range(4):
        router.wait(1)
        if route_of(request):
            router.emit(request, REFUSED)
    router.dispatcher.on_disconnect(lost, router.now)
    router.add("p2")
    assert route_of(request) == route_of(newcomer) == ("p2", "d1")


def test_a_refusal_that_arrives_before_the_status_with_new_weights_fails_no_request():
    router = Router("p1", "d1", always=True)
    request = router.submit()
    router.emit(request, REFUSED)
    router.report("p1", fingerprint="other")
    router.wait(2)
    router.report("p1", fingerprint="f")
    router.wait(TICK_SECONDS)
    assert route_of(request) == ("p1", "d1")


def test_an_incompatible_pair_fails_no_request_while_another_pair_may_recover():
    router = Router("p1", "d1", always=True)
    router.add("p2", load=EngineLoad(queued_tokens=10**6))
    request = router.submit()
    for _ in range(TIMEOUT - 1):
        while route_of(request):
            router.emit(request, REFUSED if "p1" in route_of(request) else UNREACHABLE)
        router.wait(1)
    assert not failure(request)


def test_a_refused_request_goes_elsewhere_and_a_bad_one_does_not():
    router = Router("d1", "d2")
    refused, bad = router.submit(), router.submit()
    router.emit(refused, Failed("unavailable", "Draining."))
    router.emit(bad, Failed("invalid_request", "No."))
    assert route_of(refused) == (None, "d2") and failure(bad).code == "invalid_request"


def test_a_slow_readers_job_leaves_the_worker_until_it_has_caught_up():
    router = Router("d1")
    request = router.stream()
    router.emit(request, *[Tokens([7])] * 2 * MAX_UNREAD_EVENTS)
    router.wait(5 * TIMEOUT)
    assert request.paused and len(request.events) == MAX_UNREAD_EVENTS and not router.jobs("d1")
    router.dispatcher.resume(request, router.now)
    assert router.jobs("d1")[0].choices == [[7] * (MAX_UNREAD_EVENTS - 1)]


def test_a_batchs_jobs_wait_for_as_long_as_one_of_them_is_served():
    router, arrival = Router("d"), QueueTimeTracker(0)
    queued = router.submit(arrival=arrival)
    arrival.job_admitted()
    router.wait(3 * TIMEOUT)
    arrival.job_ended(router.now)
    router.wait(TIMEOUT - TICK_SECONDS)
    assert not failure(queued)
    router.wait(TICK_SECONDS)
    assert failure(queued).code == "overloaded"


def test_a_streams_time_in_a_workers_queue_does_not_count_towards_its_timeout():
    router = Router("d1", "d2", "d3")
    request = router.stream()
    router.lose("d1")
    router.wait(2 * TIMEOUT)
    router.emit(request, Failed("unavailable", "A quarantine leaves too few pages."))
    assert route_of(request) == (None, "d3") and not failure(request)


def test_a_stream_resumes_without_a_prefill_worker_that_any_of_its_choices_outgrows():
    router = Router("d1", "d2")
    router.add("p", context_tokens=10)
    request = router.submit(n=2)
    router.emit(request, Admitted(0), KVTransferred("tcp", 1, 0), Tokens([7]), Tokens([7] * 7, choice=1))
    router.lose("d1")
    assert route_of(request) == (None, "d2")


def test_only_a_request_that_has_not_begun_is_outdated_by_new_weights():
    router = Router("d1")
    stream, queued = router.stream(), router.submit()
    router.lose("d1")
    router.wait(1)
    assert not failure(queued)
    router.add("d2", fingerprint="other")
    assert queued.outdated and failure(queued) and not stream.outdated and not failure(stream)


def test_a_loading_worker_extends_the_timeout_up_to_a_limit_and_a_blocked_one_does_not(monkeypatch):
    monkeypatch.setattr(queue_timeout, "MAX_LOADING_SECONDS", 5 * TIMEOUT)
    for obstacle, seconds in [(None, 6 * TIMEOUT), ("No device", TIMEOUT)]:
        router = Router()
        router.dispatcher = Dispatcher(RoutingConfig(waits_for_workers=True), TIMEOUT, itertools.count().__next__)
        router.add("d1", ready=False, fingerprint="", obstacle=obstacle)
        request = router.submit()
        router.wait(seconds - 1)
        assert not failure(request)
        router.wait(1)
        assert failure(request).code == "unavailable"
