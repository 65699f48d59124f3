"""The index of cached prefixes, and the choices that follow from it."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.kv_cache.page_pool import PagePool
from baton.protocol.block_hash import block_key, chunk_key, hash_blocks, salted_root
from baton.protocol.job import Admitted, Job, KVTransferred, Tokens
from baton.protocol.step_cost import StepCostModel
from baton.protocol.wire import EngineLoad, KVCacheEvents, PageCounts
from baton.worker.frontend import cache_events
from baton.worker.frontend.cache_events import CacheMirror
from baton_router.policy import prefix_index as module
from baton_router.policy.prefix_index import PrefixIndex
from tests.router.harness import LONG, ROOT, CachingRouter, block_hashes, cached_events


class Worker:
    """A real pool, whose changes reach an index as they would over a connection."""

    def __init__(self):
        self.mirror = CacheMirror()
        self.pool = PagePool(12, changed=lambda name, kept: self.mirror.apply({block_key(name): kept}))
        self.connect()

    def connect(self):
        self._link = self.mirror.subscribe()
        self.feed = self._link.__enter__()

    def read(self, hashes):
        table = self.pool.allocate(hashes, len(hashes))
        self.pool.publish(table, hashes)
        self.pool.release(table)


prompts = st.lists(st.integers(0, 1), min_size=1, max_size=8)
actions = st.sampled_from(["read", "read", "read", "report", "reconnect", "rejoin"])


@given(st.lists(st.tuples(actions, st.integers(0, 2), prompts), max_size=60), prompts)
def test_the_index_ends_up_with_exactly_what_each_worker_has(steps, asked):
    index, workers = PrefixIndex(), [Worker() for _ in range(3)]
    for worker in workers:
        index.add_worker(worker)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_events, "KEYS_PER_STATUS", 3)
        for action, number, prompt in steps:
            worker = workers[number]
            if action == "read":
                worker.read(hash_blocks(ROOT, prompt, 1))
            elif action == "report" and (events := worker.feed.take()):
                index.apply(worker, events)
            elif action != "report":
                worker.connect()
                if action == "rejoin":
                    index.remove_worker(worker)
                    index.add_worker(worker)
        for worker in workers:
            while events := worker.feed.take():
                index.apply(worker, events)
    hashes = hash_blocks(ROOT, asked, 1)
    matches = index.match(hashes, 1)
    truth = [len(list(itertools.takewhile(worker.pool.has, hashes))) for worker in workers]
    assert [index.tokens(matches, worker) for worker in workers] == truth
    assert [truth[workers.index(each)] for each in index.best(matches, len(steps))] == sorted(filter(None, truth))[::-1]
    assert index.size == sum(worker.pool.counts().cached for worker in workers)


def test_a_connection_that_falls_behind_gets_a_snapshot_and_not_every_change(monkeypatch):
    monkeypatch.setattr(cache_events, "KEYS_PER_STATUS", 10)
    worker = Worker()
    worker.feed.take()
    for token in range(1000):
        worker.read(hash_blocks(ROOT, [token], 1))
    events = list(iter(worker.feed.take, None))
    assert events[0].reset and sum(len(each.stored) + len(each.evicted) for each in events) <= 2 * 12 + 10


def test_the_index_is_bounded_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(module, "MAX_KEYS", 100)
    index = PrefixIndex()
    index.add_worker("a")
    index.apply("a", cached_events(LONG))
    index.claim("a", block_hashes([7] * 999))
    assert index.size == 100 and index.tokens(index.match(block_hashes(LONG), 16), "a") == 1600
    index.remove_worker("a")
    assert (index.size, index._cached, index._claimed) == (0, {}, {})


@pytest.mark.parametrize("workers", [3, 200])
def test_both_roles_follow_the_cache(workers):
    router = CachingRouter(*(f"{role}{number}" for role in "pd" for number in range(workers)), always=True)
    router.report("p1", cache=cached_events(LONG))
    router.report("p2", cache=cached_events(LONG[:1024]))
    router.report("d2", cache=cached_events(LONG))
    assert router.ask([*LONG, 1]).route == ("p1", "d2")
    assert router.workers["p1"].status.cache is None, "the operator would be sent it"
    router.report("p1", cache=KVCacheEvents(reset=True))
    router.wait(1)
    assert router.ask([*LONG[:1024], *[5] * 64], cache_salt="s").route[0] not in ("p1", "p2")


def test_a_salt_or_another_layout_shares_nothing():
    router = CachingRouter("d0", "d1", "d2")
    router.report("d1", cache=cached_events(LONG, salted_root(ROOT, "s")))
    router.report("d2", root_hash=b"other", cache=cached_events(LONG, b"other"))
    assert [router.ask([*LONG, 1], cache_salt=salt).route[1] for salt in ("s", "", "t")] == ["d1", "d2", "d0"]


def test_a_chunk_in_a_workers_own_tier_counts_but_for_less():
    router = CachingRouter("d0", "d1", "d2")
    router.report("d1", cache=KVCacheEvents(stored=[chunk_key(name) for name in block_hashes(LONG)[7::8]]))
    router.dispatcher.cancel(first := router.ask([*LONG, 1]), 0)
    router.wait(1)
    router.report("d2", cache=cached_events(LONG))
    assert (first.route[1], router.ask([*LONG, 2]).route[1]) == ("d1", "d2")


def test_a_burst_goes_where_its_prefix_is_being_prefilled():
    router = CachingRouter("p0", "p1", "p2", "d0", always=True)
    burst = [router.ask([*LONG, number]) for number in range(4)]
    router.report("p0", load=EngineLoad(waiting=4, queued_tokens=4 * len(LONG)))  # it counts each prompt whole
    burst += [router.ask([*LONG, number]) for number in range(12)]
    assert {request.route[0] for request in burst} == {"p0"}
    for request in burst:
        router.emit(request, Admitted(0), KVTransferred("tcp", 1, 0), Tokens([1], "length"))
    router.report("p0", load=EngineLoad())
    assert router.dispatcher.registry.prefix_index._claimed, "the worker has yet to report these pages"
    router.wait(1)
    assert not router.dispatcher.registry.prefix_index._claimed
    assert not any(worker.prefill_tokens or worker.expected_hit_tokens for worker in router.workers.values())


@pytest.mark.slow
@pytest.mark.parametrize("workers", [4, 100])
def test_a_hot_prefix_overloads_no_worker(workers):
    router = CachingRouter(*(f"{role}{number}" for role in "pd" for number in range(workers)), always=True)
    for name in ("p0", "d0"):
        router.report(name, cache=cached_events(LONG))
    routes = [router.ask([*LONG, *[number] * 512]).route for number in range(25 * workers)]
    for role in zip(*routes, strict=True):
        assert role[0][1:] == role[5][1:] == "0" and max(Counter(role).values()) < 2 * 25


def test_a_cached_system_prompt_alone_attracts_no_request():
    router = CachingRouter("d0", "d1")
    router.report("d0", cache=cached_events(LONG[:128]))
    assert Counter(router.ask([*LONG[:128], *[number] * 2000]).route[1] for number in range(4)) == {"d0": 2, "d1": 2}


def test_under_auto_a_prompt_that_prefill_has_cached_goes_there_though_it_is_short():
    router = CachingRouter("p0", "d0")
    router.report("p0", load=EngineLoad(step_cost=StepCostModel(0.02, 0.02)))
    router.dispatcher.cancel(cold := router.ask(LONG[:513]), 0)
    router.wait(1)
    router.report("p0", cache=cached_events(LONG[:512]))
    assert (cold.route[0], router.ask(LONG[:513]).route[0]) == (None, "p0")


@pytest.mark.parametrize(
    ("load", "fields", "starts"),
    [
        ({}, {}, True),
        ({"pages": PageCounts(100, 5, 5)}, {}, False),
        ({"pages": PageCounts(100, 5, 5), "running": 0}, {}, True),  # or it would wait for ever
        ({"running": 20}, {}, False),  # the pages that they are about to need
        ({}, {"choices": [[]] * 20}, False),
        ({"running": 8, "pages": PageCounts(999, 999)}, {"max_requests": 8}, False),
        ({}, {"window_pages": (0, 99, 99, 99)}, False),  # Each cache group needs pages of its own.
        ({}, {"window_pages": (0, 2, 2, 2)}, True),
        ({"waiting": 1}, {}, False),
        ({"queued_tokens": 512}, {"batch_tokens": 256}, False),
    ],
)
def test_starting_at_once_needs_pages_a_batch_slot_and_token_budget(load, fields, starts):
    router, choices = CachingRouter("d0"), fields.pop("choices", [[]])
    router.report("d0", load=EngineLoad(**{"running": 1, "pages": PageCounts(100, 50, 50)} | load), **fields)
    job = Job(id="j", fingerprint="f", prompt=LONG[:400], max_tokens=999, choices=choices)
    assert router.dispatcher.selector.can_start_at_once(job, {}, router.now) == starts


def test_starting_at_once_counts_requests_that_the_worker_has_not_reported_yet():
    router = CachingRouter("d0")
    router.report("d0", load=EngineLoad(pages=PageCounts(100, 100)))
    job = Job(id="j", fingerprint="f", prompt=[9] * 700, max_tokens=9)
    router.ask([1] * 400)
    assert router.dispatcher.selector.can_start_at_once(job, {}, router.now)
    router.ask([2] * 400)
    assert not router.dispatcher.selector.can_start_at_once(job, {}, router.now)


def test_many_decode_workers_with_a_prefix_do_not_hide_the_one_prefill_worker_that_has_it():
    router = CachingRouter(*(f"{role}{number}" for role in "pd" for number in range(100)), always=True)
    for name in ["p7", *(f"d{number}" for number in range(100))]:
        router.report(name, cache=cached_events(LONG))
    assert {router.ask([*LONG, number]).route[0] for number in range(50)} == {"p7"}


@pytest.mark.parametrize("length", [2048, 4000, 8000])
def test_a_large_burst_with_one_prefix_is_prefilled_by_one_worker(length):
    router = CachingRouter("p0", "p1", "p2", "p3", "d0", always=True)
    assert {router.ask([*range(length), number]).route[0] for number in range(128)} == {"p0"}


def test_a_hit_that_was_admitted_hides_no_other_routers_load():
    router = CachingRouter("p0", "p1", "d0", always=True)
    router.report("p0", cache=cached_events(LONG))
    router.emit(router.ask([*LONG, 1]), Admitted(2048), role="prefill")
    router.report("p0", load=EngineLoad(running=2, queued_tokens=2000))
    router.report("p1", load=EngineLoad(running=1, queued_tokens=500))
    assert router.ask([7] * 99).route[0] == "p1"


def test_a_snapshot_is_requested_for_dropped_keys_once_the_index_has_space(monkeypatch):
    monkeypatch.setattr(module, "MAX_KEYS", 128)
    index = PrefixIndex()
    for name, tokens in [("old", LONG), ("new", LONG[::-1][:64])]:
        index.add_worker(name)
        index.apply(name, cached_events(tokens))
    assert not index.needs_snapshot("new")
    index.remove_worker("old")
    assert [index.needs_snapshot("new") for _ in range(2)] == [True, False]
