"""Which adapter has which slot, and who waits for one."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from baton.engine.executor.input_batch import InputBatch
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.lora.slots import LoRASlotGate, LoRASlots
from baton.engine.plan import StepResult
from baton.engine.scheduler.scheduler import Scheduler, SchedulerConfig
from baton.protocol.job import Job


def test_an_empty_slot_goes_first_and_then_the_least_recently_used_idle_one():
    slots = LoRASlots(3)
    assert [slots.take(each) for each in ("ab", "a", "c")] == [["a", "b"], [], ["c"]]
    assert slots.take("d") == ["d"] and slots.held == {"a": 0, "c": 2, "d": 1}
    assert slots.take("ea") == ["e"] and slots.held == {"a": 0, "d": 1, "e": 2}


class Worker:
    def __init__(self, slots):
        gates, self.slots = [lambda running: LoRASlotGate(slots, running)], LoRASlots(slots)
        self.scheduler = Scheduler(PagePool(999), SchedulerConfig(4, 99, 64, 32), b"", gates=gates)
        self.batch = InputBatch(self.scheduler.limits.page_size)
        self._ids = itertools.count()

    def add(self, adapter, count=5, n=1):
        choices = [[] for _ in range(n)]
        job = Job(
            id=str(next(self._ids)), fingerprint="", prompt=[1] * 9, max_tokens=count, adapter=adapter, choices=choices
        )
        return self.scheduler.add(job)

    def step(self):
        list(self.scheduler.admit())
        plan = self.scheduler.plan()
        self.slots.take(adapters := {each.params.adapter for each in self.batch.update(plan)} - {""})
        self.scheduler.complete(plan, StepResult([[7] * each.samples for each in plan.segments]))
        return adapters


@given(st.lists(st.tuples(st.sampled_from(["", *"abcde"]), st.integers(1, 9), st.integers(1, 3)), max_size=30))
def test_no_step_has_more_adapters_than_slots_and_every_request_ends(requests):
    worker = Worker(2)
    for request in requests:
        worker.add(*request)
        assert len(worker.step()) <= 2
    assert all(len(worker.step()) <= 2 for _ in range(300))
    assert worker.scheduler.load().running == worker.scheduler.load().waiting == 0


def test_a_request_waits_for_a_slot_but_is_not_starved_and_holds_up_no_base_request():
    worker = Worker(2)
    for step in range(20):
        busy = [worker.add(adapter) for adapter in ("a", "b", "")]
        if step == 5:
            patient = worker.add("c")
        worker.step()
        assert busy[2].admissions and (step != 7 or not patient.admissions)
    assert patient.ended
