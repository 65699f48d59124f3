"""One request or one key never keeps the others from a worker's slots, pages or steps."""

import pytest

from baton.engine.loop import MAX_COMMANDS_PER_STEP
from tests.support.scheduling import Bench, answer

FEW_STEPS = 5
either_overlap = pytest.mark.parametrize("overlap", [False, True])
FLOODS = {"one request": {"request": "batch"}, "another key": {"tenant": "flooder", "priority": -9}}


def run(bench, steps):
    for _ in range(steps):
        bench.step()


def assert_all_end_right(bench, sequences):
    bench.finish()
    assert [bench.tokens(each) for each in sequences] == [answer(each.job) for each in sequences]
    assert bench.scheduler.load().pages.in_use == 0


@either_overlap
@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
@pytest.mark.parametrize("scarce", [{"pages": 999, "requests": 4}, {"pages": 100, "requests": 16}])
def test_a_short_request_starts_within_a_few_steps_of_a_flood_that_has_every_slot_or_page(overlap, flood, scarce):
    bench = Bench(batch=64, overlap=overlap, **scarce)
    long = [bench.add([number] * 8, 100, **flood) for number in range(10)]
    run(bench, 80)
    before, short = bench.scheduler.retractions, bench.add([99] * 40, 3)
    run(bench, FEW_STEPS)
    assert bench.tokens(short) and 0 < bench.scheduler.retractions - before <= 2
    assert_all_end_right(bench, [short, *long])
    assert short.admissions == 1


@either_overlap
def test_two_floods_end_up_with_equal_slots_and_then_leave_each_other_alone(overlap):
    bench = Bench(pages=999, batch=64, requests=7, overlap=overlap)
    first = [bench.add([number], 60, tenant="a", priority=-9) for number in range(10)]
    run(bench, 3)
    second = [bench.add([number], 60, tenant="b", request="batch") for number in range(10)]
    run(bench, 20)
    stepped = dict(bench.last_step())
    assert [sum(each.number in stepped for each in flood) for flood in (first, second)] == [4, 3]
    assert_all_end_right(bench, first + second)
    assert bench.scheduler.retractions == 3


def test_no_request_loses_its_only_slot_and_no_batch_yields_to_a_worse_priority_of_its_key():
    for fields in [{}, {"request": "batch", "priority": -1}]:
        bench = Bench(pages=999, requests=4)
        for number in range(4):
            bench.add([number], 20, **fields)
        bench.step()
        assert_all_end_right(bench, [bench.add([9], 2)])
        assert not bench.scheduler.retractions


def test_with_one_slot_a_short_request_waits_for_one_answer_of_a_batch():
    bench = Bench(requests=1)
    batch = [bench.add([number], 10, request="batch") for number in range(5)]
    bench.step()
    short = bench.add([9], 2)
    while not short.ended:
        bench.step()
    assert [each.admissions for each in batch] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("generate", [False, True], ids=["prefill", "colocated"])
@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
def test_a_short_prompt_is_read_in_the_middle_of_a_floods_long_one(flood, generate):
    bench = Bench(pages=400, batch=8)
    long = [bench.add([number] * 200, 1, generate, **flood) for number in range(3)]
    bench.step()
    short = bench.add([9] * 8, 1, generate)
    run(bench, 2)
    assert short.ended and not long[0].ended


def test_short_prompts_without_end_do_not_keep_another_keys_long_one_unread():
    bench = Bench(pages=400, batch=8)
    long = bench.add([1] * 80, 1, tenant="a")
    for number in range(22):
        bench.add([number + 2] * 8, 1, tenant="b")
        bench.step()
    assert long.ended


def test_a_stream_goes_on_while_a_burst_of_jobs_is_taken_in():
    bench = Bench(requests=1)
    stream = bench.add([1], 50)
    for _ in range(3 * MAX_COMMANDS_PER_STEP):
        bench.inbox.call_soon(bench.add, [2], 1)
    run(bench, 2)
    assert (len(bench.tokens(stream)), bench.scheduler.load().waiting) == (2, 2 * MAX_COMMANDS_PER_STEP)
