import mmap
from unittest import mock

import psutil
import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.input_batch import BatchSegment
from baton.engine.executor.kv_pool import allocate_memory
from baton.engine.kv_cache.sizing import PROMPT_LOGPROB_ROWS
from baton.engine.loader import ModelLoader, open_model
from baton.engine.plan import PENDING, SequenceParams, SequenceSegment, StepPlan
from baton.engine.sampling.logprobs import LOWEST_LOGPROB, prepare_logprobs, prompt_logprobs
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.torch_backend import TorchKernels
from baton.models.decoder import DecoderModel
from baton.protocol.job import SamplingParams
from baton.utils.errors import BatonError
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.steps import (
    GREEDY,
    MODELS,
    Hooks,
    assert_matches_transformers,
    assert_scores_match_transformers,
    generate,
    make_prompts,
    make_runner,
    whole_segment,
)

CPU = torch.device("cpu")


def plain(dtype, shape):
    return TorchKernels(CPU, torch.float32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("model", MODELS)
def test_mixed_steps_equal_transformers(tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    assert_matches_transformers(make_runner(folder, plain), folder, 1e-4)


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_pending_token_is_the_previous_sample_of_its_sequence(llama, page_size):
    prompts, runner = make_prompts(1, 9, 20), make_runner(llama, plain, page_size=page_size)
    with mock.patch.object(runner, "launch", wraps=runner.launch) as launch:
        answers = generate(runner, prompts, [8, 8, 8], overlap=True)
    assert answers == [reference_tokens(llama, prompt, 8) for prompt in prompts]
    assert sum(each.tokens == [PENDING] for call in launch.call_args_list for each in call.args[0].segments) == 21


def test_a_seeded_answer_does_not_depend_on_its_batch_or_chunks(llama):
    prompts, runner = make_prompts(11, 3, 20), make_runner(llama, plain)
    together = generate(runner, prompts, [12] * 3, overlap=True, sampling=SamplingParams(seed=7))
    assert together == [
        generate(runner, [prompt], [12], chunk=64, sampling=SamplingParams(seed=7))[0] for prompt in prompts
    ]
    assert together != generate(runner, prompts, [12] * 3, sampling=SamplingParams(seed=8))


def test_each_layer_holds_its_kv_when_its_hook_says_so(llama):
    runner = make_runner(llama, plain)
    hooks = Hooks(runner)
    assert runner.launch(StepPlan([whole_segment(0, 0, [5, 6, 7, 8], [9])]), hooks)().tokens == [[]]
    assert hooks.calls == [(when, layer) for layer in range(3) for when in ("before", "after")]
    assert all(hooks.copies[layer][9].equal(runner.pool[layer, 9]) for layer in range(3))


def test_an_empty_plan_samples_nothing(llama):
    assert make_runner(llama, plain).launch(StepPlan([]))().tokens == []


def test_a_launch_reads_nothing_back_from_the_device(llama):
    """Tensors on the meta device have no values, so whatever would wait for a GPU raises."""
    runner = make_runner(llama, lambda dtype, shape: TorchKernels(torch.device("meta"), dtype))
    everything = SamplingParams(
        top_k=5, top_p=0.5, min_p=0.1, logit_bias={3: 1}, repetition_penalty=2, presence_penalty=1
    )
    first = [whole_segment(0, 0, [5, 6], [0], everything, history=([5], [6])), whole_segment(1, 0, [5, 6], [1], GREEDY)]
    with mock.patch("baton.engine.executor.model_runner.download") as download:
        runner.launch(StepPlan(first))
        runner.launch(StepPlan([SequenceSegment(n, 2, [PENDING], [], True, params=None) for n in range(2)]))
        runner.launch(StepPlan([SequenceSegment(0, 3, [7, 8], [[2]], True, drafts=1, params=None)]))
        runner.launch(StepPlan([SequenceSegment(n, 5 - 2 * n, [9], [], True, params=None) for n in range(2)]))
    assert [(call.args[0].is_meta, len(call.args[0])) for call in download.call_args_list] == [(True, 2)] * 4


@pytest.mark.parametrize(("overlap", "drafts"), [(False, 0), (True, 0), (True, 3)])
def test_logprobs_equal_transformers(llama, overlap, drafts):
    load = assert_scores_match_transformers(make_runner(llama, plain), llama, 1e-4, overlap, drafts)
    assert (load.speculated_tokens_accepted > 0) == (drafts > 0)


def test_logprobs_of_steps_rereplayed_from_cpu_graphs_equal_transformers(llama):
    runner = make_runner(llama, lambda dtype, shape: NativeKernels(dtype))
    with mock.patch.object(CpuGraphs, "replay", autospec=True, side_effect=CpuGraphs.replay) as replay:
        assert_scores_match_transformers(runner, llama, 1e-4, drafts=3)
    assert replay.call_count >= 10


def test_computing_logprobs_reads_nothing_back_from_the_device(llama):
    runner = make_runner(llama, lambda dtype, shape: TorchKernels(torch.device("meta"), dtype))
    plan = StepPlan([whole_segment(0, 0, [5, 6, 7], [0], GREEDY, top_logprobs=2)])
    plan.segments[0].prompt_logprobs = [(0, 6), (1, 7)]
    with (
        mock.patch("baton.engine.executor.model_runner.download"),
        mock.patch("baton.engine.sampling.logprobs.download") as download,
    ):
        runner.launch(plan)
    assert [call.args[0].shape for call in download.call_args_list] == [(2, 3), (2, 2), (1, 3), (1, 2)]


def test_a_long_prompts_logits_exist_only_a_slice_at_a_time():
    head = mock.Mock(side_effect=lambda states: states)
    segment = BatchSegment(0, 0, [0] * 200, [], prompt_logprobs=[(row, 0) for row in range(200)])
    assert len(prompt_logprobs([segment], torch.zeros(200, 8), head)()[0]) == 200
    assert max(len(call.args[0]) for call in head.call_args_list) == PROMPT_LOGPROB_ROWS


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logprobs_are_finite_whatever_the_logits(value):
    segment = BatchSegment(0, 0, [0], [], samples=True, params=SequenceParams(top_logprobs=20))
    [entry] = prepare_logprobs([segment], torch.tensor([[value, 1, 2]]))(torch.tensor([0]))()[0]
    assert entry.logprob == LOWEST_LOGPROB and len(entry.alternatives) == 3
    assert all(LOWEST_LOGPROB <= logprob <= 0 for _, logprob in entry.alternatives)


def test_a_host_pool_is_aligned_and_takes_no_memory_until_it_is_used():
    before = psutil.Process().memory_info().rss
    pool = allocate_memory(1 << 30, CPU)
    assert psutil.Process().memory_info().rss - before < 16 << 20
    assert pool.nbytes == 1 << 30 and pool.is_contiguous()
    assert pool.data_ptr() % mmap.PAGESIZE == 0


def test_a_pool_that_cannot_be_mapped_names_the_setting():
    with pytest.raises(BatonError, match="kvCacheTokens"):
        allocate_memory(1 << 60, CPU)


def test_native_decode_steps_are_replayed_without_python_and_equal_those_with_hooks(tmp_path):
    settings = WorkerSettings(model=str(tiny_checkpoint(tmp_path, "qwen3")), kernels="native", kv_cache_tokens=256)
    _, runner = ModelLoader(settings, open_model(settings)).start()
    runner.launch(StepPlan([whole_segment(n, 0, [5 + n] * 9, [n]) for n in range(3)]))()
    plans = [
        StepPlan([whole_segment(n, 9, [token, *drafts], [n], GREEDY, len(drafts)) for n in range(sequences)])
        for token in range(10, 20)
        for sequences, drafts in [(1, []), (3, []), (1, [7, 8]), (2, [9])]
    ]
    with mock.patch.object(DecoderModel, "__call__", autospec=True, side_effect=DecoderModel.__call__) as forward:
        replayed = [runner.launch(plan)() for plan in plans]
        assert forward.call_count == 3  # one recording each for 1, 3 and 4 tokens
    assert replayed == [runner.launch(plan, mock.Mock())() for plan in plans]
    assert len({str(tokens) for tokens in replayed}) > 20
