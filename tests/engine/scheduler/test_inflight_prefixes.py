"""Prompts that arrive together compute what they share once."""

import pytest

from baton.protocol.job import Admitted, Job
from tests.support.scheduling import Bench, answer

PREFIX = [token % 7 for token in range(400)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("batch", [100, 4000])
def test_a_burst_computes_its_prefix_once(overlap, batch):
    bench = Bench(pages=2000, batch=batch, overlap=overlap)
    burst = [bench.add([*PREFIX, 10 + number], 3) for number in range(6)]
    bench.finish()
    assert bench.scheduler.load().prompt_tokens_computed == 400 + 6
    assert [bench.tokens(each) for each in burst] == [answer(each.job) for each in burst]


def test_nothing_waits_for_a_few_shared_tokens_or_behind_one_that_waits():
    bench = Bench(pages=2000, batch=4000)
    first, alike = bench.add(PREFIX, 1), bench.add([*PREFIX, 9], 1)
    other = bench.add([*PREFIX[:32], *[9] * 300], 1)
    bench.step()
    assert [number for number, _ in bench.last_step()] == [first.number, other.number] and not alike.admissions


def test_when_the_first_leaves_the_next_takes_over():
    bench = Bench(pages=2000, batch=100)
    first, second = bench.add([*PREFIX, 8], 3), bench.add([*PREFIX, 9], 3)
    bench.step()
    bench.scheduler.end(first)
    bench.finish()
    assert bench.of(second, Admitted) == [Admitted(100)] and bench.tokens(second) == answer(second.job)


def test_only_a_prompt_that_needs_a_peer_too_waits_for_a_peers_pages():
    bench = Bench(pages=2000, batch=4000)
    bench.engine.on_admitted = lambda sequence: sequence.remote and bench.scheduler.wait(sequence, "remote_kv")
    prompts = [[*PREFIX, 8], [*PREFIX, 9], [*PREFIX[:100], *[9] * 300], [*PREFIX, 10]]
    jobs = [Job(id=str(number), fingerprint="", prompt=each, max_tokens=1) for number, each in enumerate(prompts)]
    added = [bench.scheduler.add(job, remote=job is not jobs[-1]) for job in jobs]
    bench.step()
    assert [each.admissions for each in added] == [1, 0, 1, 1]
