"""An MTP head drafts from CUDA graphs, with steps overlapped."""

from unittest import mock

import pytest
import torch

from baton.engine.executor.cuda_graphs import CudaGraphs
from tests.gpu.test_gpu import TOLERANCE, flashinfer
from tests.support.drafts import job
from tests.support.gpu_models import GPU_MODELS
from tests.support.mtp import (
    HeadEngine,
    assert_proposals_are_the_heads,
    counting_checkpoint,
    mtp_checkpoint,
    runner_with_head,
)
from tests.support.steps import make_prompts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
FAMILIES = "deepseek v3", "glm-4.5", "qwen3-next", "qwen3.5", "nemotron 3"


@pytest.mark.parametrize("name", FAMILIES)
def test_draft_tokens_are_those_of_plain_torch(tmp_path, name):
    folder = mtp_checkpoint(tmp_path, **GPU_MODELS[name][0])
    engine = HeadEngine(runner_with_head(folder, flashinfer, "float16"), overlap=True)
    engine.answer([job(n, prompt) for n, prompt in enumerate(make_prompts(3, 45))])
    assert_proposals_are_the_heads(engine, folder, 2 * TOLERANCE)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_that_predicts_well_is_accepted_and_every_pass_is_replayed(tmp_path, name):
    folder = counting_checkpoint(tmp_path, **GPU_MODELS[name][0])
    engine = HeadEngine(runner_with_head(folder, flashinfer, "float16"), overlap=True)
    with mock.patch.object(CudaGraphs, "replay", autospec=True, side_effect=CudaGraphs.replay) as replay:
        assert engine.answer([job(0, [8, 9], 41)]) == {("0", 0): list(range(10, 51))}
    load = engine.scheduler.load()
    assert load.speculated_tokens_accepted == load.speculated_tokens > 20
    passes = sum(each.count for plan in engine.plans for each in plan.drafts.requests)
    assert replay.call_count == len(engine.plans) + passes
