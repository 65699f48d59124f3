"""Chooses a GPU's sampler at start-up. Checking the fused sampler against the CPU's also compiles it."""

import torch
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import SequenceParams
from baton.engine.sampling.cpu_sampler import CpuSampler
from baton.engine.sampling.device_sampler import DeviceSampler
from baton.kernels.device import joined
from baton.kernels.interface import Kernels
from baton.kernels.sampling import SamplerKernel, SupportsFusedSampler, torch_sample
from baton.protocol.job import SamplingParams
from baton.utils.slow_paths import report_slow_path

_SAMPLINGS = [
    SamplingParams(temperature=0, logit_bias={0: 100}, frequency_penalty=80),  # Token 0 wins until it is counted twice.
    SamplingParams(temperature=3, top_p=0.3),
    SamplingParams(temperature=2, top_k=40, top_p=0.8, min_p=0.05, repetition_penalty=1.5),
]


def choose_sampler(kernels: Kernels, vocab_size: int) -> SamplerKernel:
    if not isinstance(kernels, SupportsFusedSampler):
        return torch_sample
    try:
        kernel, generator = kernels.sampler(), torch.Generator().manual_seed(0)
        logits = (3 * torch.randn(len(_SAMPLINGS), vocab_size, generator=generator)).to(kernels.activation_dtype)
        fused = DeviceSampler(kernel, len(_SAMPLINGS), vocab_size, kernels.device)
        if _three_steps(fused, logits.to(kernels.device)) == _three_steps(CpuSampler(), logits):
            return kernel
        fault = "it draws other tokens than a CPU does"
    except Exception as error:  # a compiler, a driver or a kernel may raise anything
        fault = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    report_slow_path("kernels", f"Sampling takes the slower path, as the fused sampler failed its check: {fault}")
    return torch_sample


def _three_steps(sampler: CpuSampler | DeviceSampler, logits: Tensor) -> list[list[int]]:
    segments = [
        BatchSegment(number, 0, [0], [], samples=True, params=SequenceParams(each, 0, 1))
        for number, each in enumerate(_SAMPLINGS)
    ]
    segments[-1].allowed = [b"\x55" * -(-logits.shape[1] // 8)]
    for each in segments:
        sampler.add(each.sequence, each.params, ([0], []))
    inputs, steps = joined(each.tokens for each in segments).to(logits.device), []
    for _ in range(3):
        steps.append(sampler.sample(segments, inputs, logits.clone(), None).tolist())
        for each in segments:
            each.start += 1
    return steps
