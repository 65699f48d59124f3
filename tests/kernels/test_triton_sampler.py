"""The fused sampler draws what the CPU draws, in Triton's interpreter, and compiles for A100, H100 and B200."""

import math
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")

import triton
import triton.language as tl

from baton.engine.sampling import self_test
from baton.kernels.cuda.triton_kernels import sampler as module
from baton.kernels.cuda.triton_kernels.sampler import fused_sample
from baton.kernels.sampling import gumbel, torch_sample
from baton.protocol.job import SamplingParams
from tests.support import samplers
from tests.support.samplers import CPU, SAMPLINGS, decode_step, random_logits, sample_once
from tests.support.triton_compile import compiled  # noqa: F401
from tests.support.triton_interpreter import interpret

VOCAB = 2500  # three programs for each row, and a part of a tile


@pytest.fixture
def launches(monkeypatch):
    names = []
    interpret(monkeypatch, lambda name, compute: (names.append(name), compute()))
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocab", "dtype", "spread"),
    [(VOCAB, torch.float32, 1), (VOCAB, torch.bfloat16, 0.01), (9000, torch.float16, 1), (100, torch.bfloat16, 1)],
)
def test_each_kind_of_row_gets_the_token_of_the_cpu(launches, vocab, dtype, spread):
    samplers.assert_draws_as_the_cpu(fused_sample, CPU, vocab, dtype, repeats=2, spread=spread)
    assert launches == ["_summarize", "_choose", "_count_accepted"]


def test_a_step_without_penalties_takes_two_launches(launches):
    segments, logits = decode_step([SAMPLINGS[0], SAMPLINGS[6], SAMPLINGS[10]]), random_logits(3, 500)
    assert sample_once(fused_sample, logits, segments) == sample_once(None, logits, segments)
    assert launches == ["_summarize", "_choose"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_p": 0.01}, {"top_k": 40, "top_p": 0.2}])
def test_equal_logits_are_kept_together(launches, options):
    logits = torch.zeros(12, 300)
    logits[:, 100:164], logits[:, 7] = 1, 1.001
    segments = decode_step([SamplingParams(**options)] * 12)
    tokens = sample_once(fused_sample, logits, segments)
    assert tokens == sample_once(None, logits, segments)
    assert len(set(tokens)) > 8 and set(tokens) <= {7, *range(100, 164)}


@pytest.mark.slow
def test_drafts_masks_and_penalties_follow_the_cpu_over_many_steps(launches):
    samplers.assert_steps_as_the_cpu(fused_sample, CPU, 301, steps=20)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 0])
@pytest.mark.parametrize("stride", [1, 2])
def test_broken_or_flat_logits_harm_no_other_row(launches, value, stride):
    samplers.assert_broken_rows_as_the_cpu(fused_sample, CPU, 300, value, stride)


@pytest.mark.slow
def test_extreme_settings_give_the_token_of_the_cpu(launches):
    extremes = [
        {"temperature": 5e-324},
        {"temperature": 1e308},
        {"temperature": 1e30, "top_p": 1e-9},
        {"top_k": 299},
        {"top_k": 2**70, "top_p": 1 - 1e-16},
        {"min_p": 1},
        {"min_p": 5e-324, "seed": -(2**63)},
        {"repetition_penalty": 5e-324},
        {"repetition_penalty": 1e308, "top_k": 2},
    ]
    segments, logits = decode_step([SamplingParams(**each) for each in extremes]), random_logits(len(extremes), 300)
    assert sample_once(fused_sample, logits, segments) == sample_once(None, logits, segments)


@triton.jit
def _noise(result, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    tokens = tl.arange(0, SIZE)
    tl.store(result + tokens, FUNCTION(tl.full((), 12345, tl.uint32), tl.full((), 678, tl.uint32), tokens))


@pytest.mark.slow
def test_the_noise_is_that_of_the_cpu(launches):
    noise = torch.empty(1 << 17)
    _noise[(1,)](noise, module._gumbel, len(noise))
    expected = gumbel(torch.tensor([12345, 678], dtype=torch.int32), torch.arange(len(noise), dtype=torch.int32))
    torch.testing.assert_close(noise, expected, atol=2e-6, rtol=0)


def back_end(kernel):
    return SimpleNamespace(sampler=lambda: kernel, device=CPU, activation_dtype=torch.bfloat16)


@pytest.mark.slow
def test_the_check_at_start_up_runs_every_kernel(launches):
    assert self_test.choose_sampler(back_end(fused_sample), 300) is fused_sample
    assert set(launches) == {"_summarize", "_choose", "_count_accepted"}


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda logits, step: torch_sample(logits.flip(1), step), "other tokens"),
        (lambda logits, step: torch_sample(logits, step._replace(counts=step.counts.clone())), "other tokens"),
        (lambda logits, step: torch_sample(logits, step._replace(masks=~step.masks)), "other tokens"),
        (lambda logits, step: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["wrong tokens", "no counting", "wrong mask", "no compiler"],
)
def test_a_sampler_that_fails_its_check_is_reported_and_replaced(monkeypatch, kernel, reason):
    reports = []
    monkeypatch.setattr(self_test, "report_slow_path", lambda *report: reports.append(report))
    assert self_test.choose_sampler(back_end(kernel), 300) is torch_sample
    assert [(kind, reason in detail) for kind, detail in reports] == [("kernels", True)]


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [50257, 128256])
def test_it_compiles_once_for_every_kind_of_step(compiled, vocab):  # noqa: F811
    def binaries_after(samplings, offset, rejected):
        segments, inputs = decode_step(samplings), torch.ones(len(samplings) + offset, dtype=torch.int64)[offset:]
        logits = torch.empty(len(segments), vocab, dtype=torch.bfloat16)
        samplers.admitted(fused_sample, segments, vocab).sample(segments, inputs, logits, rejected)
        kernels = module._summarize, module._choose, module._count_accepted
        return sum(len(cache[0]) for kernel in kernels for cache in kernel.device_caches.values())

    first = binaries_after(SAMPLINGS[1:2], 0, None)
    assert compiled == {"_summarize", "_choose", "_count_accepted"}
    assert binaries_after(SAMPLINGS, 1, torch.zeros(13, dtype=torch.int32)[1:]) == first >= 3
    assert binaries_after(SAMPLINGS[:1], 0, None) == first
