"""The order of a FairQueue against its definition, and who a bound refuses."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from baton.utils.fair_queue import FairQueue, TenantUsage

owners = st.tuples(st.sampled_from("abc"), st.integers(0, 3))
additions = st.tuples(owners, st.integers(-1, 1))


@given(st.lists(additions | st.sampled_from(["admit", "release", "leave"]), max_size=60))
def test_the_next_is_of_the_tenant_with_fewest_slots_then_of_its_best_priority_then_of_its_smallest_request(actions):
    queue, waiting, running = FairQueue(), {}, []
    for number, action in enumerate(actions):
        if isinstance(action, tuple):
            waiting[number] = action
            queue.add(number, action[0], number, action[1])
        elif action == "release" and running:
            queue.add_held_slots(running.pop(0), -1)
        elif waiting:
            queue.discard(item := next(iter(queue if action == "admit" else waiting)))
            owner, _ = waiting.pop(item)
            if action == "admit":
                running.append(owner)
                queue.add_held_slots(owner, 1)
        assert sorted(queue) == list(waiting) and queue.held.total == len(running)
        if waiting:
            tenants = [tenant for tenant, _ in running]
            owner, priority = waiting[next(iter(queue))]
            assert tenants.count(owner[0]) == min(tenants.count(other[0]) for other, _ in waiting.values())
            rivals = [(each, running.count(other)) for other, each in waiting.values() if other[0] == owner[0]]
            assert (priority, running.count(owner)) == min(rivals)


def test_a_long_queue_gives_each_item_once_while_some_are_discarded():
    queue, seen = FairQueue(), []
    for number in range(200):
        queue.add(number, ("a", min(number, 100)), number)
    for item in queue:
        seen.append(item)
        if item % 3:
            queue.discard(item)
    assert seen == list(range(200))


def test_owners_take_turns_at_a_single_slot():
    queue, served = FairQueue(), []
    items = [*((("a", "batch"), n) for n in range(4)), (("a", "short"), 0), *((("b", n), 0) for n in range(2))]
    for number, item in enumerate(items):
        queue.add(item, item[0], number)
    while queue:
        queue.discard(item := next(iter(queue)))
        queue.add_held_slots(item[0], 1)
        queue.add_held_slots(item[0], -1)
        served.append(item[0][1])
    assert served == ["batch", 0, "short", 1, "batch", "batch", "batch"]


def test_a_flood_is_refused_while_places_are_left_for_other_requests_and_tenants():
    shares = TenantUsage()
    for owner in itertools.cycle([("flooder", batch) for batch in range(4)]):
        if not shares.allows(owner, 1, 1000):
            break
        shares.add(owner)
    assert shares.total > 900
    assert shares.allows(("flooder", "short"), 1, 1000) and shares.allows(("bystander", 0), 50, 1000)
