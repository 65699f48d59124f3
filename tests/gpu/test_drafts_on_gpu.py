"""A draft model keeps CUDA graphs and overlap, and the host never waits for the card."""

from unittest import mock

import pytest
import torch

from baton.engine.executor.cuda_graphs import CudaGraphs
from baton.engine.plan import DRAFT, PENDING, DraftPlan, DraftRequest, SequenceSegment, StepPlan
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.protocol.job import SamplingParams
from tests.gpu.test_gpu import TOLERANCE, busy_gpu, flashinfer
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import (
    assert_drafts_change_nothing,
    assert_proposals_are_greedy,
    blurred,
    job,
    runner_with_draft,
)
from tests.support.steps import GREEDY, whole_segment

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]


def test_overlapped_drafts_change_no_token_and_every_pass_is_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda *_: [])
    folder = tiny_checkpoint(tmp_path / "target")
    runner = runner_with_draft(folder, draft := blurred(folder, tmp_path / "draft"), flashinfer, "float16")
    with mock.patch.object(CudaGraphs, "replay", autospec=True, side_effect=CudaGraphs.replay) as replay:
        engine = assert_drafts_change_nothing(runner, [job(0, [9, 8, 7], 16), job(1, [4, 5], 12)], overlap=True)
    assert_proposals_are_greedy(engine, draft, TOLERANCE)
    passes = sum(max([each.count for each in plan.drafts.requests], default=0) for plan in engine.plans)
    assert sum(call.args[0] is not runner._graphs for call in replay.call_args_list) == passes


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(temperature=1e4, seed=1)], ids=["greedy", "noise"])
def test_drafting_behind_unverified_drafts_launches_without_waiting(tmp_path, sampling):
    folder = tiny_checkpoint(tmp_path)
    runner = runner_with_draft(folder, folder, flashinfer, "float16", page_size=16)

    def drafting(start, unverified, request):
        segment = SequenceSegment(0, start, [PENDING, DRAFT, DRAFT], [], True, 2, None, unverified=unverified)
        return StepPlan([segment], drafts=DraftPlan([request], [], timed=True))

    def launch_all():
        first = StepPlan([whole_segment(0, 0, [5, 6], [0], sampling)])
        second = drafting(2, 0, DraftRequest(0, 0, 0, 0, [5, 6, PENDING], 2))
        return [
            runner.launch(each) for each in (first, second, drafting(5, 2, DraftRequest(0, 0, 0, 3, [PENDING] * 3, 2)))
        ]

    # Loading a kernel and growing an allocator may wait, so the first rounds do those.
    launch_all()[-1]()
    torch.cuda._sleep(4 * 10**9)
    launch_all()[-1]()
    with busy_gpu():
        results = launch_all()
    for result in [each() for each in results][1:]:
        assert result.drafts[0] == result.tokens[0][:2]  # The draft model is the target.
        assert result.times.draft_passes == 2 and result.times.draft > 0 < result.times.target
