"""Each kind of harm must make the chaos benchmark fail."""

import copy
import random
from collections import Counter

import msgspec
import pytest

from benchmarks.chaos import checks, faults, impact, report
from benchmarks.chaos.__main__ import DEFAULT_FAULTS
from benchmarks.chaos.record import (
    Admission,
    Answer,
    Case,
    Choice,
    FaultRecord,
    IdleSnapshot,
    ProcessRecord,
    Run,
    Sample,
    Stream,
)


def incarnation(role, bytes_a_second=0):
    return ProcessRecord(role, role, [Sample(age, 10**9 + age * bytes_a_second, 40) for age in range(600)])


@pytest.fixture
def run():
    """One stream, whose decode worker is killed after its second token."""
    answer = Answer([Choice("one two three", "length", ["one", " two", " three"], [-1.0, -2.0, -3.0])], (100, 3))
    stream = Stream(0, 1.0, copy.deepcopy(answer), chunks=[2.0, 2.1, 5.1], ended=5.2, moved_bytes=1)
    stream.admissions, stream.resumptions = [Admission(1.1, 1, 2, 0), Admission(2.3, 2, 3, 16)], ["lost"]
    incarnations = [incarnation("router"), incarnation("prefill"), incarnation("decode"), incarnation("decode")]
    injected = FaultRecord(2.2, "kill", "worker", 2, 0, alone=False, recompute_seconds=[1.5])
    return Run(
        "m",
        "cpu",
        1,
        1,
        1200,
        [Case({}, answer)],
        [stream],
        incarnations,
        [injected],
        [IdleSnapshot(6, 0, [])],
        {"lost": 1},
        moves={"moved": 1, "abandoned": 1},
    )


HARMS = {
    "failed": lambda run: setattr(run.streams[0], "error", "status 502"),
    "at character 4": lambda run: setattr(run.streams[0].answer.choices[0], "text", "one one two three"),
    "finishes with stop": lambda run: setattr(run.streams[0].answer.choices[0], "finish", "stop"),
    "is off by": lambda run: setattr(run.streams[0].answer.choices[0], "logprobs", [-1.0, -2.0, -3.01]),
    "its usage": lambda run: setattr(run.streams[0].answer, "usage", (100, 4)),
    "not clean": lambda run: run.idle_checks[0].leaks.append("decode has pages_in_use 1"),
    "went wrong": lambda run: setattr(run.incarnations[1], "crash", "it ended by itself"),
    "memory of router grew": lambda run: run.incarnations.append(incarnation("router", 50_000)),
    "No prefill lived long enough": lambda run: run.incarnations[1].samples.clear(),
    "No KV moved": lambda run: setattr(run.streams[0], "moved_bytes", 0),
    "No request was resumed": lambda run: run.resumptions.clear(),
    "No stream moved": lambda run: run.moves.update(moved=0),
    "of a burst failed": lambda run: run.bursts.append(Stream(-1, 0, Answer([]), error="status 503")),
}


@pytest.mark.parametrize("words", HARMS)
def test_each_harm_is_the_one_problem_of_a_sound_run(run, words):
    assert checks.problems(run) == []
    HARMS[words](run)
    (problem,) = checks.problems(run)
    assert words in problem


def test_a_pause_is_set_against_recomputing_what_was_lost(run):
    (pause,) = impact.pauses(run, run.faults[0])
    assert (pause.seconds, pause.lost_tokens) == (pytest.approx(3.0), 102)
    saved = msgspec.json.decode(msgspec.json.encode(run), type=Run)
    assert "Median pause less median recomputing: +1.50 s. Target of 1 s: MISSED." in report.lines(saved)


def test_a_prefill_workers_death_pauses_a_stream_only_if_that_was_lent_to_it(run):
    (stream,), (fault,) = run.streams, run.faults
    stream.admissions[0].incarnation = fault.incarnation = 1
    assert len(impact.pauses(run, fault)) == 1
    stream.admissions.insert(0, Admission(1.0, 1, 2, 0))
    assert impact.held(run, 1, fault.at) and not impact.pauses(run, fault)


@pytest.mark.parametrize("seed", range(20))
def test_the_default_plan_has_a_hundred_kills_and_freezes(seed):
    planned = [fault for each_round in faults.plan(DEFAULT_FAULTS, random.Random(seed)) for fault in each_round]
    assert len(planned) == DEFAULT_FAULTS
    assert len(planned) - Counter(fault.action for fault in planned)["terminate"] >= 100
    assert min(Counter(fault.role for fault in planned).values()) > 40
