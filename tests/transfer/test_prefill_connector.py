"""A prefill worker's page accounts while a WRITE will not end. The test speaks for the rooms, and computes no KV."""

from unittest import mock

import pytest

from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.loop import CallQueue
from baton.engine.plan import StepResult
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.job import Admitted, Failed, Job
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.wire import JobDispatch, PageCounts
from baton.worker.core.engine_core import EngineCore
from baton_prefill.connector import PrefillConnector

KV_SPEC = KVCacheSpec(layers=1, kv_heads=1, head_size=1, page_size=2, dtype="float32")
STALLED = Failed("transfer_failed", "stalled")


class Prefill:
    def __init__(self):
        self.events, self.rooms, self.pool = [], mock.Mock(), PagePool(10)
        runner = mock.Mock(launch=lambda plan, hooks: lambda: StepResult([[] for _ in plan.segments]))
        scheduler = Scheduler(self.pool, SchedulerConfig(KV_SPEC.page_size, 20, 20, 8), b"")
        open_rooms, inbox = mock.Mock(return_value=self.rooms), CallQueue()
        connector = PrefillConnector(scheduler, inbox, KV_SPEC, open_rooms)
        self.engine = EngineCore(
            scheduler, runner, lambda events, _: self.events.extend(events), inbox, KV_SPEC, connector
        )
        (self.effects,) = open_rooms.call_args.args

    def open_room(self, name, prompt):
        self.engine.add_request(
            JobDispatch(job=Job(id=name, fingerprint="f", prompt=prompt, max_tokens=1), bootstrap_room=1)
        )
        self.effects.start(key := self.rooms.offer.call_args.args[0].id, [0])
        return key

    def stall(self, key):
        self.counts()
        self.effects.finish(key, STALLED)
        self.effects.quarantine(key)

    def counts(self):
        while self.engine.step():
            pass
        return self.pool.counts()


@pytest.mark.parametrize("together", [False, True])
def test_source_pages_that_rooms_share_are_quarantined_once_and_until_the_last_write_ends(together):
    """Computed together, the two have a copy each of their prefix, of which the cache keeps the first."""
    prefill = Prefill()
    first = prefill.open_room("a", [1, 2, 3, 4, 5, 6, 0])
    if not together:
        prefill.counts()
    second = prefill.open_room("b", [1, 2, 3, 4, 7, 8, 9, 0])
    copies = 2 * together
    prefill.stall(first)
    assert prefill.counts() == PageCounts(10, free=5 - copies, in_use=2 + copies, quarantined=3)
    prefill.stall(second)
    assert prefill.counts() == PageCounts(10, free=5 - copies, quarantined=5 + copies)
    prefill.effects.release(first)
    assert prefill.counts() == PageCounts(10, free=5 - copies, cached=1, quarantined=4 + copies)
    assert prefill.pool.usable == 6 - copies
    prefill.effects.release(second)
    assert prefill.counts() == PageCounts(10, free=6, cached=4)


def test_a_prompt_that_the_quarantine_leaves_too_few_pages_for_fails_once_and_leaves_nothing():
    prefill = Prefill()
    prefill.stall(prefill.open_room("stalled", [1] * 13))
    key = prefill.open_room("large", [2] * 11)
    prefill.open_room("small", [3] * 9)
    prefill.counts()
    prefill.effects.finish(key, Failed("transfer_failed", "Decode has left the room meanwhile."))
    prefill.counts()
    prefill.engine.close_request("large")
    prefill.rooms.withdraw.assert_called_once_with(key)
    prefill.effects.release(key)
    assert prefill.counts() == PageCounts(10, in_use=4, quarantined=6)
    assert [event.code for name, event in prefill.events if name == "large"] == ["unavailable"]
    assert ("small", Admitted(cached_tokens=0)) in prefill.events
