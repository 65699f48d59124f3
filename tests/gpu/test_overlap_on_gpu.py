"""Draft tokens, grammars and layer hooks keep CUDA graphs, and the host never waits for the card."""

from unittest import mock

import pytest
import torch
from msgspec import structs

from baton.engine.plan import PENDING, LayerHooks, SequenceSegment, StepPlan
from baton.protocol.job import SamplingParams
from tests.gpu.test_gpu import TOLERANCE, busy_gpu, flashinfer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.overlap import assert_overlap_changes_nothing
from tests.support.steps import MODELS, make_runner, whole_segment

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

GREEDY_SEVENS = SamplingParams(temperature=0, logit_bias={7: 100})
SEVENS = structs.replace(GREEDY_SEVENS, presence_penalty=1)


@pytest.mark.parametrize("model", ["llama", "group of 7, two windows"])
def test_overlap_changes_no_token_and_every_step_is_replayed(tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    runner, reference = (make_runner(folder, flashinfer, "float16") for _ in range(2))
    with mock.patch.object(runner._graphs, "replay", wraps=runner._graphs.replay) as replay:
        steps = assert_overlap_changes_nothing(runner, folder, TOLERANCE, reference=reference)
    assert replay.call_count == steps and any(call.args[3] is not None for call in replay.call_args_list)


def test_steps_behind_drafts_and_ahead_of_masks_launch_without_waiting(tmp_path):
    runner = make_runner(tiny_checkpoint(tmp_path), flashinfer, "float16", page_size=16)
    only_9_or_11 = (1 << 9 | 1 << 11).to_bytes(-(-runner.model.vocab_size // 32) * 4, "little")

    def later(number, start, drafts, unverified=0):
        return SequenceSegment(number, start, [PENDING, *drafts], [], True, len(drafts), None, unverified=unverified)

    def launch_all():
        """Sequence 0 has one draft accepted and two rejected. Sequence 1 gets its masks after each launch."""
        first = [whole_segment(n, 0, [5, 6], [n], SEVENS, history=([5, 6], []), top_logprobs=0) for n in range(2)]
        results = [runner.launch(StepPlan(first), LayerHooks())]
        for segments, allowed in [
            ([later(0, 2, [7, 8, 7]), later(1, 2, [])], [only_9_or_11]),
            ([later(0, 6, [7], unverified=3), later(1, 3, [13])], [13, 14]),
        ]:
            results.append(runner.launch(StepPlan(segments, masks_pending=True)))
            segments[1].allowed = allowed
        return [*results, runner.launch(StepPlan([later(0, 6, [], unverified=1), later(1, 5, [])]))]

    # Loading a kernel and growing an allocator may wait, so the first rounds do those.
    launch_all()[-1]()
    torch.cuda._sleep(4 * 10**9)
    expected = [result() for result in launch_all()]
    with busy_gpu():
        results = launch_all()
    assert [result() for result in results] == expected
    assert expected[1].tokens[1] in ([9], [11]) and expected[2].tokens == [[7, 7], [13, 14]]
    alone = runner.launch(StepPlan([whole_segment(0, 0, [5, 6, *[7] * 5], [0], GREEDY_SEVENS, top_logprobs=0)]))()
    assert expected[3].logprobs[0][0].logprob == pytest.approx(alone.logprobs[0][0].logprob, abs=TOLERANCE)
