"""What the scheduler does for a worker that has both streams and other workers' prompts."""

import pytest

from baton.protocol.step_cost import NO_TARGET, StepCostModel
from tests.support.scheduling import Bench, answer


def chunk_beside(bench, stream, target):
    stream.itl_target, bench.scheduler.step_cost = target, StepCostModel(step_seconds=1, token_seconds=1 / 16)
    bench.step()
    (first, _), (_, chunk) = bench.last_step()
    assert first == stream.number
    return chunk


@pytest.mark.parametrize(("target", "chunk"), [(NO_TARGET, 63), (5.0, 32)])
def test_only_a_stated_itl_target_slows_the_prompts_that_came_with_a_stream(target, chunk):
    bench = Bench(batch=64)
    stream, _ = bench.add([1] * 4, 50), bench.add([2] * 200, 1)
    bench.step()
    assert chunk_beside(bench, stream, target) == chunk


def test_the_default_limit_protects_a_stream_from_a_long_prompt_that_was_there_before_it():
    bench = Bench(batch=64)
    bench.add([2] * 200, 1)
    stream = bench.add([1], 50, remote=True)
    bench.step()
    assert chunk_beside(bench, stream, NO_TARGET) == 16


def test_a_stream_that_lacks_a_page_retracts_itself_and_never_a_prompt_of_a_room():
    bench = Bench(pages=64, batch=2)
    stream = bench.add([1], 200)
    bench.step()
    sent = bench.add([2] * 160, 1, generate=False)
    bench.scheduler.hold(sent)  # as its room does
    for _ in range(150):
        bench.step()
    assert sent.ended and (sent.admissions, bench.scheduler.retractions) == (1, 1)
    bench.scheduler.drop_hold(sent)
    bench.finish()
    assert bench.tokens(stream) == answer(stream.job)


@pytest.mark.parametrize("generate", [False, True])
def test_the_last_tokens_of_a_stream_in_mid_move_pass_a_long_prompt(generate):
    bench = Bench(pages=128, batch=16)
    first = bench.add([1] * 20, 6)
    bench.finish()
    long = bench.add([2] * 200, 1)
    bench.step()
    moved = bench.add([1] * 20, 9, generate, remote=generate, choices=[[*bench.tokens(first), 3]])
    bench.step()
    assert bench.last_step() == [(moved.number, 2 + generate), (long.number, 14 - generate)]
