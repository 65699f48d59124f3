"""The fused sampler and the plain torch one draw what the CPU draws, at the sizes of real vocabularies."""

import math
from types import SimpleNamespace

import pytest
import torch

from baton.engine.sampling.self_test import choose_sampler
from baton.kernels.sampling import torch_sample
from baton.protocol.job import SamplingParams
from tests.support import samplers
from tests.support.samplers import SAMPLINGS, decode_step, random_logits

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

CUDA, VOCAB = torch.device("cuda"), 128256


@pytest.fixture
def fused():
    from baton.kernels.cuda.triton_kernels.sampler import fused_sample

    return fused_sample


@pytest.fixture(params=["fused", "torch"])
def kernel(request):
    return torch_sample if request.param == "torch" else request.getfixturevalue("fused")


@pytest.mark.parametrize(
    ("vocab", "dtype", "spread"),
    [(VOCAB, torch.float32, 1), (VOCAB, torch.bfloat16, 1), (VOCAB, torch.bfloat16, 0.1), (50257, torch.float16, 1)],
)
def test_the_gpu_draws_what_the_cpu_draws(kernel, vocab, dtype, spread):
    samplers.assert_draws_as_the_cpu(kernel, CUDA, vocab, dtype, repeats=16, spread=spread)


def test_drafts_masks_and_penalties_follow_the_cpu_over_many_steps(kernel):
    samplers.assert_steps_as_the_cpu(kernel, CUDA, VOCAB, steps=12, slots=16)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0])
@pytest.mark.parametrize("stride", [1, 2])
def test_broken_or_flat_logits_harm_no_other_row(kernel, value, stride):
    samplers.assert_broken_rows_as_the_cpu(kernel, CUDA, VOCAB, value, stride)


def test_a_token_is_the_same_in_every_run_and_batch(fused):
    samplings = [SamplingParams(top_p=0.3), SamplingParams(top_k=2000, top_p=0.5), *SAMPLINGS] * 20
    segments, logits = decode_step(samplings), random_logits(len(samplings), VOCAB).to(CUDA, torch.bfloat16) / 8
    first = samplers.sample_once(fused, logits, segments)
    assert all(samplers.sample_once(fused, logits, segments) == first for _ in range(10))
    assert [samplers.sample_once(fused, logits[n : n + 1], [segments[n]])[0] for n in range(28)] == first[:28]


def test_admission_and_a_step_do_not_wait_for_the_gpu(kernel):
    segments = decode_step(SAMPLINGS)
    segments[0].allowed, segments[1].allowed = [7], [b"\x0f" * (VOCAB // 8)]
    segments[-1].tokens, segments[-1].drafts = [1, 2, 3], 2
    inputs = torch.tensor([token for each in segments for token in each.tokens], device=CUDA)
    logits = random_logits(len(inputs), VOCAB).to(CUDA, torch.bfloat16)
    rejected = torch.zeros(len(segments), dtype=torch.int32, device=CUDA)
    expected = samplers.admitted(kernel, segments, VOCAB, CUDA).sample(segments, inputs, logits, rejected).tolist()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = samplers.admitted(kernel, segments, VOCAB, CUDA).sample(segments, inputs, logits, rejected)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.tolist() == expected


def test_the_fused_sampler_passes_its_check_at_start_up(fused):
    kernels = SimpleNamespace(sampler=lambda: fused, device=CUDA, activation_dtype=torch.bfloat16)
    assert choose_sampler(kernels, VOCAB) is fused
