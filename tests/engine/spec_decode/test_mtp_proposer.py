"""A checkpoint's MTP head behind the real loader, scheduler and runner."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.loader import ModelLoader
from baton.engine.plan import DRAFT, PENDING, DraftPlan, DraftRequest, SequenceSegment, StepPlan
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.job import SamplingParams
from baton.store.weights.checkpoint import read_checkpoint
from baton.worker.model_check import check_model
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import LIMITS, assert_drafts_change_nothing, job, varied_jobs
from tests.support.gpu_models import GPU_MODELS
from tests.support.mtp import (
    MTP_MODELS,
    HeadEngine,
    assert_proposals_are_the_heads,
    counting_checkpoint,
    mtp_checkpoint,
    read_tensors,
    runner_with_head,
    without_head,
)
from tests.support.steps import GREEDY, make_prompts, whole_segment

pytestmark = pytest.mark.slow
NARROW = SamplingParams(temperature=0, logit_bias=dict.fromkeys([7, 8, 9], 100))  # A random head is then often right.


def native(dtype, shape):
    return NativeKernels(dtype)


@pytest.fixture
def no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda *_: [])


def settings_for(folder, **settings):
    return WorkerSettings(model=str(folder), kv_cache_tokens=512, max_requests=4, threads=1, **settings)


@pytest.mark.parametrize("name", MTP_MODELS)
def test_answers_are_unchanged(tmp_path, name):
    runner = runner_with_head(
        counting_checkpoint(tmp_path, **MTP_MODELS[name]), native, limits=LIMITS._replace(slots=8)
    )
    jobs = [*varied_jobs(), job("hot", [5, 6], 40, SamplingParams(temperature=1.5, seed=4))]
    for overlap in False, True:
        assert_drafts_change_nothing(runner, jobs, overlap)


@pytest.mark.parametrize("name", MTP_MODELS)
def test_a_head_that_predicts_well_gives_four_tokens_in_each_step(tmp_path, name):
    engine = HeadEngine(runner_with_head(counting_checkpoint(tmp_path, **MTP_MODELS[name]), native))
    with mock.patch.object(CpuGraphs, "replay", autospec=True, side_effect=CpuGraphs.replay) as replay:
        assert engine.answer([job(0, [8, 9], 41)]) == {("0", 0): list(range(10, 51))}
    load = engine.scheduler.load()
    assert (load.speculated_tokens, load.speculated_tokens_accepted, len(engine.plans)) == (30, 30, 11)
    assert replay.call_count == 10 + 30


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["deepseek v3", "qwen3.5"])
def test_the_heads_kv_is_right_after_rejections_forks_retraction_and_lookups(tmp_path, name, overlap):
    folder, (shared, other) = mtp_checkpoint(tmp_path, **MTP_MODELS[name]), make_prompts(40, 6)
    jobs = [
        job(0, other, 100, NARROW),
        job(1, other[::-1] * 2, 100, NARROW),
        job(2, shared, 16, NARROW, choices=[[], []]),
    ]
    runner = runner_with_head(folder, native)
    engine = HeadEngine(runner, overlap=overlap, pages=38)
    assert engine.answer(jobs) == HeadEngine(runner, drafts=False).answer(jobs)
    load = engine.scheduler.load()
    assert 0 < load.speculated_tokens_accepted < load.speculated_tokens
    assert load.retractions
    assert any(each.drafts and DRAFT not in each.tokens for plan in engine.plans for each in plan.segments)
    assert any(each.first > 1 for plan in engine.plans for each in plan.drafts.requests)  # as a fork's is
    assert_proposals_are_the_heads(engine, folder)


@pytest.mark.usefixtures("no_lookup")
def test_after_a_prefix_hit_the_head_drafts_at_once_from_the_positions_that_were_computed(tmp_path):
    folder, (prompt,) = mtp_checkpoint(tmp_path, **MTP_MODELS["glm-4.5"]), make_prompts(41)
    engine = HeadEngine(runner_with_head(folder, native))
    engine.answer([job(0, prompt, 1)])
    engine.answer([job(1, prompt, 12)])
    first, *_ = requests = [each for plan in engine.plans for each in plan.drafts.requests]
    assert (first.start, len(first.tokens), first.count) == (41, 1, 3) and {each.first for each in requests} == {41}
    assert_proposals_are_the_heads(engine, folder)


@pytest.mark.usefixtures("no_lookup")
def test_a_full_slot_starts_again_from_the_latest_hidden_states(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["glm-4.5"])
    engine = HeadEngine(runner_with_head(folder, native, limits=LIMITS._replace(context_tokens=80)))
    engine.answer([job(0, *make_prompts(20), 100)])
    assert len({each.first for plan in engine.plans for each in plan.drafts.requests}) >= 3
    assert_proposals_are_the_heads(engine, folder)


def test_drafting_reads_nothing_back_from_the_device(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["glm-4.5"] | {"first_k_dense_replace": 4})
    runner = runner_with_head(folder, lambda dtype, _: TorchKernels(torch.device("meta"), dtype))
    second = SequenceSegment(0, 2, [PENDING, DRAFT, DRAFT], [[2]], True, 2, None)
    with mock.patch("baton.engine.executor.model_runner.download") as download:
        runner.launch(StepPlan([whole_segment(0, 0, [5, 6], [0], GREEDY)], drafts=DraftPlan([], [(0, 0)])))
        runner.launch(StepPlan([second], drafts=DraftPlan([DraftRequest(0, 0, 1, 1, [6, PENDING], 2)], [(0, 0)])))
    assert [(call.args[0].is_meta, len(call.args[0])) for call in download.call_args_list] == [(True, 1), (True, 5)]


@pytest.mark.usefixtures("no_lookup")
@pytest.mark.parametrize("name", ["deepseek v3", "qwen3.5"])
def test_the_gpu_path_drafts_from_cuda_graphs(tmp_path, monkeypatch, name):
    pytest.importorskip("flashinfer")
    pytest.importorskip("triton")
    from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
    from tests.support.flashinfer import Library

    library, folder = Library(monkeypatch), mtp_checkpoint(tmp_path, **GPU_MODELS[name][0])
    kernels = partial(FlashInferKernels, torch.device("cpu"))
    runner = runner_with_head(folder, kernels, "float16", LIMITS._replace(draft_tokens=2, slots=1), max_requests=2)
    engine = HeadEngine(runner, overlap=True)
    engine.answer([job(0, [9, 8, 7], 7, NARROW)])
    assert_proposals_are_the_heads(engine, folder, tolerance=0.05)
    assert library.calls["replay"] == len(engine.plans) + sum(
        it.count for p in engine.plans for it in p.drafts.requests
    )


def test_the_head_takes_memory_only_with_speculation(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["qwen3.5 moe"])
    plain, drafting = (check_model(settings_for(folder, speculative_tokens=n), read_checkpoint(folder)) for n in (0, 2))
    assert (plain.drafts_from, drafting.drafts_from) == (None, "the checkpoint's MTP head")
    head_bytes = sum(it.nbytes for name, it in read_tensors(folder).items() if name.startswith("mtp."))
    assert drafting.weight_bytes == plain.weight_bytes and drafting.working_bytes > plain.working_bytes + head_bytes
    assert drafting.kv == plain.kv
    assert check_model(settings_for(folder), read_checkpoint(without_head(folder))) == plain


def test_a_draft_model_takes_the_place_of_the_head(tmp_path):
    folder, draft = mtp_checkpoint(tmp_path / "model", **MTP_MODELS["glm-4.5"]), tiny_checkpoint(tmp_path / "draft")
    assert check_model(settings_for(folder, draft_model=str(draft)), read_checkpoint(folder)).drafts_from == str(draft)


def test_a_head_without_weights_leaves_prompt_lookup_and_a_warning(tmp_path, caplog):
    folder = without_head(mtp_checkpoint(tmp_path, **MTP_MODELS["deepseek v3"]))
    assert not ModelLoader(settings_for(folder), read_checkpoint(folder)).drafts and not caplog.messages
    assert not ModelLoader(settings_for(folder, speculative_tokens=2), read_checkpoint(folder)).drafts
    (message,) = caplog.messages
    assert "only from prompt lookup" in message and "lacks the tensor model.layers.3.eh_proj.weight" in message


def test_released_weights_take_the_head_with_them(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["glm-4.5"])
    loader = ModelLoader(settings_for(folder, speculative_tokens=2), read_checkpoint(folder))
    runner = loader.load(None)
    held = [weakref.ref(each) for each in (runner.model.lm_head, runner.drafter._model.eh_proj)]
    runner.set_weights(None)
    gc.collect()
    assert [each() for each in held] == [None, None]
