"""The real FlashInfer kernels and CUDA graphs. A first run compiles kernels, which takes many minutes."""

import contextlib
import threading
from functools import partial
from unittest import mock

import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader
from baton.engine.lora.loading import open_adapter
from baton.engine.plan import PENDING, SequenceSegment, StepPlan
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.selector import choose_kernels
from baton.kernels.self_test import check_kernels
from baton.protocol.job import SamplingParams
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from baton.worker.core.memory import MemoryManager
from benchmarks.harness.hardware import measure_limits
from benchmarks.suites.adapters import random_adapter
from tests.support.checkpoints import MOE_MODELS, reference_logprobs, reference_tokens, tiny_checkpoint
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.pool import prompt, running_pool, with_numbered_tokens
from tests.support.steps import (
    GREEDY,
    MODELS,
    assert_matches_transformers,
    assert_scores_match_transformers,
    generate,
    generate_with_logprobs,
    make_prompts,
    make_runner,
    whole_segment,
)
from tests.support.structured_output import assert_guided_answers_match_transformers
from tests.support.tiering import Tiered, filled
from tests.support.vision import asking, picture, reference_answer, reference_inputs, tiny_vision_checkpoint

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.timeout(1800),
]

flashinfer = partial(choose_kernels, "flashinfer", "auto")
TOLERANCE = 0.03  # of a logprob, in float16
EVERYTHING = SamplingParams(
    top_k=50, top_p=0.9, min_p=0.01, logit_bias={3: 1}, repetition_penalty=1.2, frequency_penalty=1
)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def runner(llama):
    return make_runner(llama, flashinfer, "float16")


@pytest.fixture
def replay():
    real = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=real) as spy:
        yield spy


@contextlib.contextmanager
def busy_gpu():
    """What is launched inside queues behind about two seconds of work, which must outlast the block."""
    torch.cuda.synchronize()
    torch.cuda._sleep(4 * 10**9)
    done = torch.cuda.Event()
    done.record()
    yield
    assert not done.query(), "the host waited for the GPU"


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, AttentionShape(32, 8, 128, 16)),
        (torch.bfloat16, AttentionShape(32, 8, 128, 16, fp8=True)),
        (torch.bfloat16, AttentionShape(28, 4, 128, 1)),
        (
            torch.float16,
            AttentionShape(9, 3, 64, 16, frozenset({AttentionParams(), AttentionParams(4096, scale=0.2, soft_cap=2)})),
        ),
        (torch.float16, AttentionShape(5, 1, 64, 256, frozenset({AttentionParams(4096)}))),
    ],
)
def test_every_operation_equals_plain_torch(dtype, shape):
    kernels = choose_kernels("auto", "auto", dtype, shape)
    assert kernels.name == "flashinfer"
    check_kernels(kernels, dtype, shape)


@pytest.mark.parametrize("model", MODELS)
def test_a_model_equals_transformers_with_every_step_replayed(tmp_path, replay, model):
    folder = tiny_checkpoint(tmp_path, **MODELS[model])
    assert_matches_transformers(make_runner(folder, flashinfer, "float16"), folder, TOLERANCE, overlap=True)
    assert replay.call_count == 14


def test_scores_equal_transformers_with_decode_replayed(runner, llama, replay):
    assert_scores_match_transformers(runner, llama, TOLERANCE, overlap=True)
    assert replay.call_count >= 10


def test_guided_answers_equal_transformers(runner, llama):
    assert_guided_answers_match_transformers(runner, llama, TOLERANCE, overlap=True)


def test_float32_steps_down_to_plain_torch_on_the_gpu(llama, caplog):
    runner, prompts = make_runner(llama, partial(choose_kernels, "auto", "auto")), make_prompts(1, 9, 20)
    assert runner.kernels.name == "torch" and runner.pool.is_cuda and "not float32" in caplog.text
    assert generate(runner, prompts, [8] * 3, overlap=True) == [reference_tokens(llama, each, 8) for each in prompts]


def test_graphs_equal_eager_steps(runner, replay):
    # The bias makes both runs follow the same tokens, whatever their rounding.
    run = partial(generate_with_logprobs, sampling=SamplingParams(temperature=0, logit_bias={7: 100}))
    prompts, counts = make_prompts(1, 2, 3, 40, 70), [20, 16, 12, 8, 4]
    _, eager = run(runner, prompts, counts, chunk=70, eager=True)
    assert replay.call_count == 0
    _, replayed = run(runner, prompts, counts, chunk=70)
    assert replay.call_count == 20
    torch.testing.assert_close(replayed, eager, atol=TOLERANCE, rtol=0)


def test_steps_launched_ahead_equal_steps_in_turn_when_the_gpu_lags(runner):
    prompts, counts, launch = make_prompts(1, 9, 30), [20, 12, 5], runner.launch
    in_turn = generate(runner, prompts, counts)

    def lagging(plan, hooks=None):
        torch.cuda._sleep(10**8)
        return launch(plan, hooks)

    runner.pool.fill_(torch.nan)
    with mock.patch.object(runner, "launch", lagging):
        assert generate(runner, prompts, counts, overlap=True) == in_turn


def test_prefill_and_the_pending_decode_after_it_launch_without_waiting(runner):
    def launch_both():
        samplings = list(enumerate([GREEDY, EVERYTHING]))
        prefill = StepPlan([whole_segment(n, 0, [5, 6], [n], each, history=([5, 6], [])) for n, each in samplings])
        decode = StepPlan([SequenceSegment(n, 2, [PENDING], [], samples=True, params=None) for n, _ in samplings])
        return runner.launch(prefill), runner.launch(decode)

    # Loading a kernel and growing an allocator may wait, so the first round does those.
    torch.cuda._sleep(4 * 10**9)
    expected = [result() for result in launch_both()]
    with busy_gpu():
        results = launch_both()
    assert [result() for result in results] == expected


def test_written_returns_only_when_the_layer_holds_its_kv(runner):
    hooks, copies, stream = mock.Mock(), [], torch.cuda.Stream()
    torch.cuda._sleep(4 * 10**9)  # as above, so that the allocators grow now
    runner.launch(StepPlan([whole_segment(0, 0, [5, 6, 7, 8], [3])]))()
    with busy_gpu():
        result = runner.launch(StepPlan([whole_segment(1, 0, [5, 6, 7, 8], [9])]), hooks)

    def read_as_a_transfer_would():
        with torch.cuda.stream(stream):
            for layer, written in (call.args for call in hooks.after_layer.call_args_list):
                written()
                copies.append(runner.pool[layer, 9].cpu())

    thread = threading.Thread(target=read_as_a_transfer_would)
    thread.start()
    thread.join()
    assert result().tokens == [[]]
    assert torch.stack(copies).equal(runner.pool[:, 3].cpu())


def test_the_limits_that_are_measured_are_the_cards():
    limits = measure_limits()
    assert limits.name == torch.cuda.get_device_name()
    assert limits.bytes_per_second > 0 and limits.flops_per_second > 0


@pytest.mark.parametrize("overlap", [False, True])
def test_kv_comes_back_from_pinned_host_memory(llama, overlap):
    runner, (prompt,) = make_runner(llama, flashinfer, "float16", page_size=16, context=1024), make_prompts(300)
    tier, cold = filled(runner, prompt)
    assert torch.frombuffer(next(iter(tier._chunks.values())), dtype=torch.uint8).is_pinned()
    assert Tiered(runner, tier, overlap).answer(prompt) == (256, cold)


def test_experts_in_bfloat16_are_fused_and_replayed(tmp_path, replay, caplog):
    folder = tiny_checkpoint(tmp_path, **MOE_MODELS["qwen3_moe"] | {"num_experts_per_tok": 8})
    assert_matches_transformers(make_runner(folder, flashinfer, "bfloat16"), folder, 8 * TOLERANCE, overlap=True)
    assert "slower path" not in caplog.text and replay.call_count == 14


def test_adapters_equal_peft_with_decode_replayed(runner, llama, tmp_path, replay, caplog):
    assert_mixed_batches_match_peft(runner, llama, tmp_path, TOLERANCE, overlap=True)
    assert replay.call_count >= 15 and "LoRA" not in caplog.text


def test_slots_take_at_most_half_of_what_was_free_before_any_existed(runner, llama, tmp_path, monkeypatch):
    def opened(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 0))
        monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        return open_adapter(WorkerSettings(model=str(llama)), runner, folder, [])

    folder = random_adapter(tmp_path / "adapter", runner.adapters.targets, 0)
    runner.adapters.find = {(adapter := opened(1 << 30)).digest: adapter}.__getitem__
    generate(runner, make_prompts(3), [1], adapters=[adapter.digest])
    least = runner.adapters.slot_bytes() + 2 * adapter.values.nbytes
    assert opened(least).digest == adapter.digest
    with pytest.raises(BatonError, match="may take half"):
        opened(least - 2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
@pytest.mark.parametrize("sizes", [(1, 2), (2, 1)])
def test_ranks_on_nccl_hand_over(llama, tmp_path, sizes):
    (folder := tmp_path / "numbered").mkdir()
    prefill, decode = ({"tensor_parallel": size} for size in sizes)
    settings = {"dtype": "float16", "kv_cache_tokens": 4096, "transport": "nixl"}
    with running_pool(with_numbered_tokens(llama, folder), tmp_path, prefill, decode, **settings) as pool:
        answer = pool.router.complete(tokens := prompt(100, 0), 12)
        logprobs = reference_logprobs(llama, tokens + answer[:-1])[len(tokens) - 1 :]
        assert (logprobs.amax(1) - logprobs[range(12), answer]).max() < TOLERANCE and pool.moved_bytes()


def test_memory_is_returned_and_new_weights_are_replayed(llama, tmp_path, replay):
    settings = WorkerSettings(model=str(llama), dtype="float16", kv_cache_tokens=1 << 18, max_requests=8)
    loader, newer = ModelLoader(settings, read_checkpoint(llama)), tiny_checkpoint(tmp_path, seed=1)
    memory_manager, held = MemoryManager(loader, runner := loader.load(None), None), torch.cuda.memory_reserved()
    pool_bytes = runner.pool.nbytes
    memory_manager.change(("weights", "kv_cache"), None)
    assert held - torch.cuda.memory_reserved() >= 0.9 * pool_bytes
    memory_manager.change((), read_checkpoint(newer))
    assert_matches_transformers(runner, newer, TOLERANCE, overlap=True)
    assert replay.call_count


def test_an_image_equals_transformers(tmp_path):
    folder, image = tiny_vision_checkpoint(tmp_path / "model", "llava_next"), picture(90, 50)
    with running_pool(folder, tmp_path, dtype="float16", kv_cache_tokens=4096, transport="nixl") as pool:
        options = {"model": "model", "max_tokens": 1, "temperature": 0, "logprobs": True}
        (choice,) = pool.router.client.chat.completions.create(messages=asking(image, "What?"), **options).choices
    _, (expected,) = reference_answer(folder, reference_inputs(folder, image, "What?"), 1)
    assert choice.logprobs.content[0].logprob == pytest.approx(expected, abs=TOLERANCE)
