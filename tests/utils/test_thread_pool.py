import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.utils.thread_pool import FairThreadPool, RoundRobinQueue


def test_tenants_take_turns():
    queue = RoundRobinQueue()
    for item in ["a1", "a2", "a3", "b1", "c1", "b2"]:
        queue.push(item[0], 1, item)
    assert [queue.pop() for _ in range(6)] == ["a1", "b1", "c1", "a2", "b2", "a3"]


@pytest.mark.parametrize("taken", [0, 1, 2, 30])
def test_a_small_item_waits_for_one_large_one_at_most(taken):
    queue = RoundRobinQueue()
    for number in range(40):
        queue.push("", 1000, number)
    assert [queue.pop() for _ in range(taken)] == list(range(taken))
    queue.push("", 1, "small")
    assert "small" in (queue.pop(), queue.pop())


def test_small_items_do_not_starve_a_large_one():
    queue = RoundRobinQueue()
    queue.push("", 1000, "large")
    for number in range(40):
        queue.push("", 1, number)
    assert "large" in (queue.pop(), queue.pop())


@given(st.lists(st.none() | st.tuples(st.sampled_from("ab"), st.integers(0, 5)), max_size=60))
def test_each_item_comes_out_once(steps):
    queue, held = RoundRobinQueue(), set()
    for number, step in enumerate(steps):
        if step:
            queue.push(*step, number)
            held.add(number)
        elif held:
            held.remove(queue.pop())
    assert sorted(queue.pop() for _ in held) == sorted(held)


def test_a_pool_skips_cancelled_tasks_and_survives_errors():
    pool, release, ran = FairThreadPool(1, "test"), threading.Event(), []
    pool.submit("", 0, lambda: release.wait(20))
    cancelled, failing = pool.submit("", 1, lambda: ran.append(1)), pool.submit("", 1, lambda: 1 / 0)
    last = pool.submit("", 1, lambda: "done")
    assert cancelled.cancel()
    release.set()
    assert isinstance(failing.exception(20), ZeroDivisionError) and last.result(20) == "done" and not ran
