import random

from baton_sim.planner.traces import TraceRequest
from benchmarks import routing


def test_in_the_routing_study_conversations_find_their_workers():
    draw, talks, requests = random.Random(0), [], []
    for number in range(400):
        if number % 3 == 0:
            talks.append([0])
        talk = draw.choice(talks[-8:])
        talk.append(number + 1)
        requests.append(TraceRequest(number / 4, 512 * len(talk) - 7, 50, tuple(talk)))
    _, _, *rows = routing.hit_rates(routing.prompts_of(requests))
    shares = [float(row[3].rstrip("%")) for row in rows]
    assert [row[1] for row in rows] == ["Baton", "round-robin"] * 2
    assert min(shares[::2]) > 90 > 75 > max(shares[1::2])


def test_the_timed_decisions_are_right_ones():
    assert routing.decision_times(100, 20_000, 2000)[-2] == "100%"
