"""Which workers a request with an adapter may go to, and prefers."""

from baton.protocol.block_hash import salted_root
from baton.protocol.wire import AdapterStatus, EngineLoad
from tests.router.harness import LONG, ROOT, TIMEOUT, CachingRouter, cached_events

OLD, NEW = {"a": AdapterStatus("old")}, {"a": AdapterStatus("new")}


def test_only_workers_with_the_very_adapter_get_it_and_one_with_it_in_a_slot_first():
    router = CachingRouter("d0", "d1", "d2", "d3")
    router.report("d1", adapters=OLD, slots=["old"])
    router.report("d2", adapters=NEW)
    router.report("d3", adapters=NEW, slots=["new"], load=EngineLoad(running=2))
    routes = [router.ask([number], adapter="new").route[1] for number in range(12)]
    assert routes[:3] == ["d3"] * 3 and set(routes) == {"d2", "d3"}


def test_a_name_resolves_to_the_adapter_version_that_a_pair_can_serve():
    router = CachingRouter("p0", "d0", "d1", "d2", always=True)
    for names, adapters, offered in [
        (["d0"], {"a": AdapterStatus()}, {"a": AdapterStatus()}),
        (["d0", "d1", "d2"], OLD, {"a": AdapterStatus()}),
        (["p0"], OLD, OLD),
        (["d0", "d1"], NEW, OLD),
        (["p0"], NEW, NEW),
        (["p0"], {"a": AdapterStatus(refusal="No.")}, {"a": AdapterStatus(refusal="No.")}),
        (["p0", "d0", "d1", "d2"], {}, {}),
    ]:
        for name in names:
            router.report(name, adapters=adapters)
        assert router.dispatcher.registry.adapters("f") == offered


def test_the_base_models_cache_attracts_no_request_for_an_adapter():
    router = CachingRouter("d0", "d1", "d2")
    router.report("d0", adapters=OLD, cache=cached_events(LONG))
    router.report("d1", adapters=OLD, cache=cached_events(LONG, salted_root(ROOT, "old")))
    router.report("d2", adapters=OLD, cache=cached_events(LONG[:1024], salted_root(ROOT, "", "old")))
    assert router.ask([*LONG, 1], adapter="old").route[1] == "d2"


def test_a_request_whose_adapter_has_gone_is_outdated():
    router = CachingRouter("d0", "d1")
    router.report("d0", adapters=OLD)
    begun, queued = router.stream(adapter="old"), router.submit(adapter="old")
    router.lose("d0")
    router.wait(1)
    assert queued.outdated and not begun.attempt
    router.wait(TIMEOUT + 1)
    assert begun.outdated and not router.workers["d1"].sender.jobs


def test_with_no_prefill_worker_an_adapter_is_offered_and_its_request_waits():
    router = CachingRouter("d0", always=True)
    router.report("d0", adapters=OLD)
    assert router.dispatcher.registry.adapters("f") == OLD
    request = router.submit(adapter="old")
    router.wait(1)
    assert not request.events and request in router.dispatcher.active_requests()


def test_an_adapter_can_be_served_only_by_a_ready_pair_that_has_it():
    router = CachingRouter("p0", "d0", "d1", always=True)
    job = router.submit(adapter="old").job
    for name, fields, can in [("d0", {}, False), ("p0", {}, True), ("d0", {"ready": False}, False)]:
        router.report(name, adapters=OLD, **fields)
        assert router.dispatcher.registry.can_serve(job) == can
