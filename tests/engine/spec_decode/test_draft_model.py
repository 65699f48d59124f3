"""A draft model behind the real scheduler and runner."""

from functools import partial
from unittest import mock

import pytest
import torch

from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.plan import DRAFT, PENDING, DraftPlan, DraftRequest, SequenceSegment, StepPlan
from baton.engine.sampling.batch_sampler import BatchSampler
from baton.engine.spec_decode.draft_scheduler import DraftScheduler
from baton.engine.spec_decode.prompt_lookup import PromptLookup
from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
from baton.kernels.torch_backend import TorchKernels
from baton.protocol.job import SamplingParams
from tests.support.checkpoints import tiny_checkpoint
from tests.support.drafts import (
    LIMITS,
    DraftEngine,
    assert_drafts_change_nothing,
    assert_proposals_are_greedy,
    blurred,
    job,
    runner_with_draft,
    varied_jobs,
)
from tests.support.flashinfer import Library
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import BACK_ENDS, GREEDY, MODELS, make_prompts, make_runner, whole_segment

CPU = torch.device("cpu")


def plain(dtype, shape):
    return TorchKernels(CPU, dtype)


def native(dtype, shape):
    return NativeKernels(dtype)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """One layer has full attention, and the other a window."""
    options = MODELS["group of 7, two windows"] | {"num_attention_heads": 2, "num_hidden_layers": 2}
    return tiny_checkpoint(tmp_path_factory.mktemp("target"), **options)


@pytest.fixture(scope="module")
def draft(target, tmp_path_factory):
    return blurred(target, tmp_path_factory.mktemp("draft"))


@pytest.fixture
def no_lookup(monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda *_: [])


class Unsure(DraftScheduler):
    """Its proposer is to stop early, whatever the costs."""

    min_confidence = 0.03

    def plan(self, *step):
        plan = super().plan(*step)
        for request in plan.requests if plan else ():
            request.min_confidence = self.min_confidence
        return plan


@pytest.mark.usefixtures("no_lookup")
def test_a_step_whose_rows_must_not_shift_gets_every_planned_draft(target, draft, monkeypatch):
    """That is a step with images, whose embeddings go to the rows of the plan."""
    runner = runner_with_draft(target, draft, native)
    sample = runner.drafter._sample
    monkeypatch.setattr(runner.drafter, "_sample", lambda *arguments: sample(*arguments[:-1], may_stop=False))
    monkeypatch.setattr(Unsure, "min_confidence", 1.25)
    engine = DraftEngine(runner, scheduler=Unsure(runner.drafter.limits))
    engine.answer(varied_jobs()[:1])
    planned = [request.count for plan in engine.plans if plan.drafts for request in plan.drafts.requests]
    assert [len(drafts) for _, drafts in engine.proposals] == [count for count in planned if count]
    assert max(planned) > 1


@pytest.mark.parametrize(("kernels", "overlap"), [(native, False), (native, True), (plain, False)])
def test_answers_are_unchanged(target, draft, kernels, overlap):
    engine = assert_drafts_change_nothing(runner_with_draft(target, draft, kernels), varied_jobs(), overlap)
    assert engine.scheduler.load().jumped_tokens


@pytest.mark.usefixtures("no_lookup")
@pytest.mark.parametrize("overlap", [False, True])
def test_a_copy_of_the_target_is_always_right_since_it_draws_with_the_same_noise(target, overlap):
    engine = DraftEngine(runner_with_draft(target, target, native), overlap=overlap)
    jobs = varied_jobs()[:2] if overlap else varied_jobs()[:3]  # With overlap, penalties lack the tokens in flight.
    engine.answer(jobs)
    load = engine.scheduler.load()
    assert load.speculated_tokens_accepted == load.speculated_tokens > 40


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
def test_the_drafts_kv_is_right_after_rejections_hits_forks_retraction_and_lookups(target, draft, overlap, monkeypatch):
    monkeypatch.setattr("baton.engine.scheduler.sequence.RESERVED_DECODE_TOKENS", 0)
    (shared, other), runner = make_prompts(40, 6), runner_with_draft(target, draft, native)
    jobs = [job(0, shared, 30, choices=[[], []]), job(1, [*shared, 9], 30), job(2, other * 3, 90), job(3, other, 90)]
    engine = assert_drafts_change_nothing(runner, jobs, overlap, pages=56)
    segments = [each for plan in engine.plans for each in plan.segments]
    assert engine.scheduler.retractions and any(each.params and each.start >= 36 for each in segments)
    assert any(each.drafts and DRAFT not in each.tokens for each in segments)
    assert_proposals_are_greedy(engine, draft)


@pytest.mark.slow
@pytest.mark.usefixtures("no_lookup")
@pytest.mark.parametrize("overlap", [False, True])
def test_a_full_slot_starts_again_from_the_latest_tokens(target, draft, overlap):
    runner = runner_with_draft(target, draft, native, limits=LIMITS._replace(context_tokens=80))
    engine = DraftEngine(runner, overlap=overlap)
    engine.answer([job(0, *make_prompts(20), 100)])
    assert len({each.first for plan in engine.plans for each in plan.drafts.requests}) >= 3
    assert_proposals_are_greedy(engine, draft)


@pytest.mark.usefixtures("no_lookup")
def test_catching_up_with_a_long_prompt_takes_several_steps_in_which_other_streams_still_draft(target):
    engine = DraftEngine(runner_with_draft(target, target, native))
    engine.answer([job(n, prompt, 26) for n, prompt in enumerate(make_prompts(4, 100))])
    steps = [plan.drafts.requests for plan in engine.plans]
    assert max(len(each.tokens) for requests in steps for each in requests) <= 34
    assert sum([bool(each.count) for each in requests] == [True, False] for requests in steps) >= 2
    load = engine.scheduler.load()
    assert len({each.slot for requests in steps for each in requests if each.count}) == 2
    assert load.speculated_tokens_accepted == load.speculated_tokens


@pytest.mark.parametrize("family", ["windows", pytest.param("recurrent", marks=pytest.mark.slow)])
def test_an_unsure_draft_model_stops_early(target, draft, family, tmp_path):
    if family == "recurrent":
        target = tiny_checkpoint(tmp_path, **RECURRENT_MODELS["nemotron 3"])
    jobs = [*varied_jobs(), job("noise", [5, 6], 40, SamplingParams(temperature=3, seed=4))]
    runner = runner_with_draft(target, draft, native, limits=LIMITS._replace(slots=8))
    engine = assert_drafts_change_nothing(runner, jobs, False, scheduler=Unsure(runner.drafter.limits))
    assert {len(drafts) for _, drafts in engine.proposals} == {1, 2, 3}
    assert engine.scheduler.load().speculated_tokens < sum(it.drafts for plan in engine.plans for it in plan.segments)


@pytest.mark.parametrize("sizes", [(260, 300), (300, 260)])
def test_the_vocabularies_may_be_padded_differently(tmp_path, sizes):
    target, draft = (tiny_checkpoint(tmp_path / str(size), vocab_size=size) for size in sizes)
    jobs = [job(0, [5, 6], 60, SamplingParams(temperature=20, seed=1))]
    engine = assert_drafts_change_nothing(runner_with_draft(target, draft, native), jobs, overlap=False)
    assert max(max(drafts) for _, drafts in engine.proposals) < 260


@pytest.mark.usefixtures("no_lookup")
def test_drafting_and_verifying_replay_cpu_graphs(target, draft):
    engine = DraftEngine(runner_with_draft(target, draft, native))
    with mock.patch.object(CpuGraphs, "replay", autospec=True, side_effect=CpuGraphs.replay) as replay:
        engine.answer([job(0, [5, 6])])
    assert replay.call_count == len(engine.plans) - 1 + sum(len(drafts) for _, drafts in engine.proposals)


def test_drafting_reads_nothing_back_from_the_device(target, draft):
    runner = make_runner_on_meta(target, draft)
    first = whole_segment(0, 0, [5, 6], [0], SamplingParams(top_k=5, presence_penalty=1), history=([5, 6], []))
    first.pages = [[0], [1]]
    second = SequenceSegment(0, 2, [PENDING, DRAFT, DRAFT], [[2], [3]], True, 2, None)
    with mock.patch("baton.engine.executor.model_runner.download") as download:
        runner.launch(StepPlan([first]))
        runner.launch(StepPlan([second], drafts=DraftPlan([DraftRequest(0, 0, 0, 0, [5, 6, PENDING], 2)], [], True)))
    assert [(call.args[0].is_meta, len(call.args[0])) for call in download.call_args_list] == [(True, 1), (True, 5)]


def make_runner_on_meta(target, draft):
    """Its tensors have no values, so whatever would wait for a GPU raises."""
    return runner_with_draft(target, draft, lambda dtype, _: TorchKernels(torch.device("meta"), dtype))


@pytest.mark.slow
@pytest.mark.usefixtures("no_lookup")
def test_the_gpu_path_drafts_from_cuda_graphs_at_positions_that_the_device_corrects(target, draft, monkeypatch):
    library, reference = Library(monkeypatch), make_runner(target, plain)
    runner = runner_with_draft(
        target, draft, partial(FlashInferKernels, CPU), "float16", LIMITS._replace(draft_tokens=2)
    )
    jobs = [job(0, [9, 8, 7], 12), job(1, [4, 5], 7)]
    with mock.patch.object(runner._batch, "corrected", side_effect=AssertionError("the host read the counts back")):
        engine = assert_drafts_change_nothing(runner, jobs, overlap=True, reference=reference)
    assert_proposals_are_greedy(engine, draft, tolerance=0.03)
    assert library.calls["replay"] >= 2 * len(engine.plans)


@pytest.mark.slow
@pytest.mark.parametrize("level", available_levels())
@pytest.mark.parametrize(("dtype", "quantization"), [("bfloat16", None), ("float32", None), ("bfloat16", "int4")])
def test_a_verified_token_gets_the_very_same_logits_on_the_native_kernels(tmp_path, level, dtype, quantization):
    """So not even a near tie can fall the other way. The context is long enough for attention to be cut in parts."""
    folder = tiny_checkpoint(tmp_path, dtype=dtype, num_attention_heads=8, num_key_value_heads=1)
    runner = make_runner(folder, BACK_ENDS[level], dtype, page_size=16, context=512, quantization=quantization)
    (tokens,), seen = make_prompts(340), []
    torch.set_num_threads(2)

    def logits_in_steps_of(size):
        seen.clear()
        for start in range(300, 334, size):
            pages = range(runner.kv_spec.pages_for(start + size))
            runner.launch(StepPlan([whole_segment(0, start, tokens[start : start + size], pages, GREEDY, size - 1)]))
        return torch.cat(seen)[:34]

    def note(_, segments, inputs, logits, rejected):
        seen.append(logits.clone())
        return logits.argmax(1), dict, {}

    runner.launch(StepPlan([whole_segment(0, 0, tokens[:300], range(19))]))
    with mock.patch.object(BatchSampler, "sample", note):
        alone = logits_in_steps_of(1)
        assert [size for size in (2, 3, 5, 9, 17) if not logits_in_steps_of(size).equal(alone)] == []
