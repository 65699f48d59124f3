"""Drives the CPU's sampler and a device's with the same steps. The interpreter's tests and the GPU's share this."""

import math
import random

import numpy as np
import torch

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import PENDING, SequenceParams
from baton.engine.sampling.cpu_sampler import CpuSampler
from baton.engine.sampling.device_sampler import DeviceSampler
from baton.kernels.device import joined
from baton.protocol.job import SamplingParams

CPU = torch.device("cpu")
PENALTIES = {"repetition_penalty": 1.25, "presence_penalty": 0.5, "frequency_penalty": 0.3}
# One for each way through the fused kernel.
SAMPLINGS = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, logit_bias={3: 2.5}, **PENALTIES),
    SamplingParams(),
    SamplingParams(top_k=1),
    SamplingParams(temperature=4, top_k=3),
    SamplingParams(temperature=4, top_k=300),
    SamplingParams(temperature=3, top_p=0.8),
    SamplingParams(temperature=9, top_p=0.02),
    SamplingParams(top_p=0),
    SamplingParams(temperature=3, min_p=0.4),
    SamplingParams(temperature=5, top_k=20, top_p=0.4),
    SamplingParams(temperature=2, top_k=50, top_p=0.9, min_p=0.02, logit_bias={1: 9, 2: -100}, **PENALTIES),
]


def random_logits(rows, vocab, seed=0):
    return 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(seed))


def decode_step(samplings, positions=None, choices=None):
    """A one-token segment for each, whose prompt is that token."""
    positions, choices = positions or range(len(samplings)), choices or [0] * len(samplings)
    return [
        BatchSegment(number, position, [1], [], samples=True, params=SequenceParams(sampling, choice, 1))
        for number, (sampling, position, choice) in enumerate(zip(samplings, positions, choices, strict=True))
    ]


def admitted(kernel, segments, vocab, device=CPU, history=([1, 2], [2, 3, 3])):
    """A sampler that has these sequences. Without a kernel it is the CPU's."""
    sampler = DeviceSampler(kernel, len(segments), vocab, device) if kernel else CpuSampler()
    for each in segments:
        sampler.add(each.sequence, each.params, history)
    return sampler


def sample_once(kernel, logits, segments):
    sampler = admitted(kernel, segments, logits.shape[1], logits.device)
    inputs = joined(each.tokens for each in segments).to(logits.device)
    return sampler.sample(segments, inputs, logits.clone(), None).tolist()


def assert_draws_as_the_cpu(kernel, device, vocab, dtype, repeats=1, spread=1.0):
    segments = decode_step(SAMPLINGS * repeats)
    logits = (spread * random_logits(len(segments), vocab)).to(dtype)
    assert sample_once(kernel, logits.to(device), segments) == sample_once(None, logits, segments)


def assert_broken_rows_as_the_cpu(kernel, device, vocab, value, stride):
    """Every other row is broken, and even those get the CPU's token."""
    segments = decode_step([SAMPLINGS[number] for number in (0, 0, 6, 6, 10, 10, 2)])
    logits = random_logits(len(segments), vocab)
    logits[1::2, stride - 1 :: stride] = value
    assert sample_once(kernel, logits.to(device), segments) == sample_once(None, logits, segments)


def assert_steps_as_the_cpu(kernel, device, vocab, steps, slots=3, seed=0):
    """Sequences come and go, sit out steps, and have drafts, masks, forced tokens and rejected drafts in flight.

    A few tokens have most of the mass, so that drafts are accepted and the penalties decide.
    """
    rng, likely = random.Random(seed), [0, 5, vocab // 2, vocab - 1]
    cpu, other = CpuSampler(), DeviceSampler(kernel, slots, vocab, device)
    running, verdicts = {}, set()  # the parameters and the next start, by sequence

    def allowed():
        if (kind := rng.random()) < 0.4:
            return rng.choice(likely)
        bits = np.random.default_rng(rng.randrange(1000)).random(vocab + 32) < (0.5 if kind < 0.8 else 0)
        bits[rng.sample(range(vocab), 2)] = True
        return np.packbits(bits, bitorder="little").tobytes()

    for step in range(steps):
        for number in [number for number in running if rng.random() < 0.1]:
            del running[number]
            cpu.remove(number), other.remove(number)
        for number in range(step * slots, (step + 1) * slots - len(running)):
            sampling = SamplingParams(
                temperature=rng.choice([0, 0.7]),
                top_k=rng.choice([0, 3]),
                top_p=rng.choice([1, 0.7]),
                seed=number,
                logit_bias=rng.choice([{}, {rng.choice(likely): 1.0}]),
                **rng.choice([{}, PENALTIES, PENALTIES, {"frequency_penalty": 1}]),
            )
            history, params = (rng.choices(likely, k=2), rng.choices(likely, k=3)), SequenceParams(sampling, step, 2)
            running[number] = params, 4
            cpu.add(number, params, history), other.add(number, params, history)
        segments = []
        for number, (params, start) in rng.sample(list(running.items()), slots):
            samples = not segments or rng.random() < 0.8
            drafts, known = rng.choices(likely, k=rng.choice([0, 1, 3]) * samples), rng.choice([1, 1, 3])
            masks = [allowed() for _ in range(len(drafts) + 1)] if rng.random() < 0.3 else None
            tokens = [PENDING] * known + drafts
            segments.append(BatchSegment(number, start - known + 1, tokens, [], samples, len(drafts), params, masks))
        logits = random_logits(sum(each.samples + each.drafts for each in segments), vocab, step) / 6
        logits[:, likely] += math.log(vocab) + 6
        inputs = joined(each.tokens for each in segments).clamp(min=0)
        expected = cpu.sample(segments, inputs, logits.clone(), None).tolist()

        sampled = iter(expected)
        for each in segments:
            own, taken = [next(sampled) for _ in range(each.samples + each.drafts)], int(each.samples)
            while taken and taken <= each.drafts and own[taken - 1] == each.tokens[taken - 1 - each.drafts]:
                taken += 1
            verdicts |= {taken > 1} if each.drafts else set()
            running[each.sequence] = each.params, running[each.sequence][1] + taken
        rejected = torch.tensor([rng.randrange(3) for _ in segments], dtype=torch.int32)
        for each, count in zip(segments, rejected.tolist(), strict=True):
            each.start += count * (step % 2)
        on_device = inputs.to(device), logits.to(device), rejected.to(device) if step % 2 else None
        assert other.sample(segments, *on_device).tolist() == expected, f"step {step}"
    assert verdicts == {False, True}, "some draft must be accepted, and some rejected"
