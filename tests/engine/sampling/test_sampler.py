"""The CPU's sampler, and the plain torch one of a GPU. tests/kernels/test_triton_sampler.py has the fused one."""

import math
from collections import Counter
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.sampling import sampler
from baton.engine.sampling.penalties import SparsePenalties
from baton.engine.sampling.sampler import SamplingMetadata
from baton.kernels.sampling import gumbel, scaled, torch_sample
from baton.protocol.job import SamplingParams
from tests.support import samplers
from tests.support.samplers import CPU, decode_step, sample_once

VOCAB = 500
FILTERS = [
    SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature in (0.4, 1.0, 1.7)
    for top_k in (0, 1, 20, VOCAB + 1)
    for top_p in (0.0, 0.5, 0.95, 1.0)
    for min_p in (0.0, 0.05, 1.0)
]


def sample_with(kernel, logits, rows):
    segments = decode_step(*zip(*[(row.sampling, row.position, row.choice) for row in rows], strict=True))
    return sample_once(kernel, logits, segments)


@pytest.fixture(params=[None, torch_sample], ids=["by row", "batched"])
def sample(request):
    return partial(sample_with, request.param)


def random_logits(rows, vocab=VOCAB):
    return 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))


def warped(logits, sampling):
    """What transformers would sample from."""
    warpers = [transformers.TemperatureLogitsWarper(sampling.temperature)]
    warpers += [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    warpers += [transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    warpers += [transformers.MinPLogitsWarper(sampling.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, logits[None])[0]


def assert_follows(tokens, probabilities):
    """Pearson's test, at five standard deviations, with the rare tokens as one class."""
    counts, expected = torch.tensor(tokens).bincount(minlength=len(probabilities)), probabilities * len(tokens)
    assert counts[probabilities == 0].sum() == 0
    common = expected >= 10
    statistic = ((counts - expected)[common] ** 2 / expected[common]).sum()
    statistic += (counts - expected)[~common].sum() ** 2 / expected[~common].sum().clamp(min=1)
    assert statistic < common.sum() + 5 * math.sqrt(2 * common.sum())


def test_the_kept_tokens_are_those_of_transformers():
    logits = random_logits(len(FILTERS))
    scores = scaled(logits, torch.tensor([[sampling.temperature] for sampling in FILTERS]))
    for row, sampling in enumerate(FILTERS):
        kept = scores[row] >= sampler.row_floor(scores[row], sampling)
        assert kept.equal(warped(logits[row], sampling).isfinite()), sampling


def test_bias_comes_first_then_repetition_then_frequency_and_presence():
    prompt, answer, bias = [1, 2, 2, 3, 10, 11, 12], [3, 4, 4, 4, 5, 13], {2: -100.0, 4: 100.0, 9: 0.5}
    sampling = SamplingParams(logit_bias=bias, repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=-0.7)
    logits = random_logits(2)
    processors = [
        transformers.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()}),
        transformers.RepetitionPenaltyLogitsProcessor(1.3),
    ]
    expected = logits.clone()
    expected[1:] = transformers.LogitsProcessorList(processors)(torch.tensor([prompt + answer]), logits[1:])
    for token, count in Counter(answer).items():
        expected[1, token] -= 0.4 * count - 0.7
    penalties = SparsePenalties()
    penalties.add(0, prompt, answer)
    rows = [SamplingMetadata(SamplingParams(), 0, 0), SamplingMetadata(sampling, 0, 6)]
    sampler.sample(logits, rows, penalties=penalties)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_takes_the_best_token_after_bias(sample, dtype):
    logits, greedy = random_logits(3).to(dtype), SamplingMetadata(SamplingParams(temperature=0), 0, 0)
    best = logits.argmax(1).tolist()
    assert sample(logits, [greedy] * 3) == best
    forced = SamplingMetadata(SamplingParams(temperature=0, logit_bias={7: 100, VOCAB + 8: 100, -9: 100}), 0, 0)
    assert sample(logits, [greedy, forced, greedy]) == [best[0], 7, best[2]]


@pytest.mark.parametrize(
    "make_row",
    [
        lambda n: SamplingMetadata(SamplingParams(seed=n - 2000), 0, 0),
        lambda n: SamplingMetadata(SamplingParams(temperature=2.5), 0, n),
        lambda n: SamplingMetadata(SamplingParams(temperature=1.5, top_k=30, top_p=0.9, min_p=0.01), n, 0),
    ],
    ids=["seeds", "positions", "choices"],
)
def test_draws_follow_the_distribution(sample, make_row):
    logits, rows_metadata = random_logits(1, 100), [make_row(n) for n in range(4000)]
    assert_follows(
        sample(logits.expand(4000, -1), rows_metadata), warped(logits[0], rows_metadata[0].sampling).softmax(-1)
    )


def test_successive_draws_are_independent():
    keys = [sampler.noise_key(SamplingMetadata(SamplingParams(), 0, n)) for n in range(20000)]
    tokens = gumbel(torch.tensor(keys, dtype=torch.int32), torch.arange(8, dtype=torch.int32)).argmax(dim=1)
    assert_follows((8 * tokens[::2] + tokens[1::2]).tolist(), torch.full((64,), 1 / 64))


@pytest.mark.parametrize(
    "neighbour", [(0, 0, 1), (0, 0, 2), (0, 0, 256), (0, 0, 1 << 16), (0, 1, 0), (1, 0, 0), (0, 1, -1)], ids=str
)
def test_the_noise_of_neighbouring_seeds_choices_and_positions_is_independent(neighbour):
    def winners(seed, choice, offset):
        rows = [SamplingMetadata(SamplingParams(seed=seed), choice, n + offset) for n in range(1, 4001)]
        keys = torch.tensor([sampler.noise_key(row) for row in rows], dtype=torch.int32)
        return gumbel(keys, torch.arange(8, dtype=torch.int32)).argmax(dim=1)

    assert_follows((8 * winners(0, 0, 0) + winners(*neighbour)).tolist(), torch.full((64,), 1 / 64))


def test_each_bit_of_the_position_flips_each_bit_of_the_key_half_the_time():
    def keys(flipped):
        rows = [SamplingMetadata(SamplingParams(), 0, n << 20 | n ^ flipped) for n in range(1000)]
        return torch.tensor([sampler.noise_key(row) for row in rows])

    changes = torch.stack([keys(1 << bit) for bit in range(20)]) ^ keys(0)
    shares = (changes[..., None] >> torch.arange(32) & 1).float().mean(dim=1)
    assert (shares - 0.5).abs().max() < 5 * 0.5 / math.sqrt(1000)


@pytest.mark.slow
def test_the_far_tail_of_a_large_vocabulary_gets_its_share():
    logits = torch.zeros(1, 50000)
    logits[0, 0] = math.log(49999)
    tokens = sampler.sample(logits.expand(1000, -1), [SamplingMetadata(SamplingParams(), 0, n) for n in range(1000)])
    assert_follows(((tokens + 4999) // 5000).tolist(), torch.tensor([0.5] + [0.05] * 10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "ties"])
def test_a_sampled_token_is_the_same_alone_in_a_batch_and_in_every_way(sample, dtype):
    logits = random_logits(len(FILTERS)).to(dtype)
    rows_metadata = [SamplingMetadata(sampling, 0, n) for n, sampling in enumerate(FILTERS)]
    alone = [
        int(sampler.sample_by_row(row[None], [metadata])) for row, metadata in zip(logits, rows_metadata, strict=True)
    ]
    assert sample(logits, rows_metadata) == alone


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "ties"])
def test_a_batch_of_every_kind_of_row_gets_the_tokens_of_the_cpu(dtype):
    samplers.assert_draws_as_the_cpu(torch_sample, CPU, VOCAB, dtype, repeats=6)


def test_drafts_masks_and_penalties_in_a_batch_follow_the_cpu_over_many_steps():
    samplers.assert_steps_as_the_cpu(torch_sample, CPU, 301, steps=30, slots=20)


def test_the_noise_is_fixed():
    """A seed should give the same answer in every release. The reference is in Python's unbounded integers."""

    def scramble(bits):
        for multiplier, shift in (0x85EBCA6B, 13), (0xC2B2AE35, 16):
            bits = bits * multiplier % 2**32
            bits ^= bits >> shift
        return bits

    a, b = sampler.stream_key(-5, 1)
    assert (a, b) == (-471107111, -826897363)
    first, second = key = sampler.noise_key(SamplingMetadata(SamplingParams(seed=-5), 1, 2))
    assert [each % 2**32 for each in key] == [scramble(scramble(2 ^ a) + b), scramble(scramble(2 ^ b) + a)]
    tokens = [0, 1, 2, 150000]
    uniform = [(scramble(scramble(token ^ first) + second) % 2**31 + 0.5) / 2**31 for token in tokens]
    noise = gumbel(torch.tensor(key, dtype=torch.int32), torch.tensor(tokens, dtype=torch.int32))
    assert noise.tolist() == pytest.approx([-math.log(-math.log1p(-each)) for each in uniform], abs=1e-5)


def test_rounding_seldom_changes_a_draw(sample):
    logits, rows_metadata = random_logits(1000), [SamplingMetadata(SamplingParams(), 0, n) for n in range(1000)]
    nudged = logits + 1e-3 * logits.flip(0).sign()
    assert sum(a != b for a, b in zip(sample(logits, rows_metadata), sample(nudged, rows_metadata), strict=True)) <= 5


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"top_p": 0},
        {"top_p": 1e-9, "temperature": 1e30},
        {"top_k": 1, "temperature": 1e308},
        {"min_p": 1},
    ],
)
def test_the_narrowest_settings_are_greedy(sample, options):
    logits = random_logits(20)
    assert (
        sample(logits, [SamplingMetadata(SamplingParams(**options), 0, n) for n in range(20)])
        == logits.argmax(1).tolist()
    )


EXTREMES = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 5e-324, 1e-30, 1, 1e30, 1e308]),
    top_p=st.sampled_from([0, 1e-9, 0.9, 1 - 1e-16, 1]),
    top_k=st.sampled_from([0, 1, VOCAB - 1, VOCAB, 2**70]),
    min_p=st.sampled_from([0, 5e-324, 1]),
    seed=st.sampled_from([-(2**63), -1, 2**63 - 1]),
    logit_bias=st.sampled_from([{}, {1: 100, VOCAB - 1: -100}]),
    frequency_penalty=st.sampled_from([-2, 0, 2]),
    presence_penalty=st.sampled_from([-2, 0, 2]),
    repetition_penalty=st.sampled_from([5e-324, 1e-30, 1, 1e30, 1e308]),
)


@pytest.mark.filterwarnings("error")
def test_extreme_settings_and_broken_logits_harm_no_other_row(sample):
    logits, usual = random_logits(3), SamplingMetadata(SamplingParams(top_p=0.9, frequency_penalty=1), 0, 1)
    undisturbed = sample(logits, [usual] * 3)

    @given(EXTREMES, st.sampled_from([0.0, math.nan, math.inf, -math.inf, 3e38]), st.sampled_from([1, 2, VOCAB]))
    def check(sampling, value, stride):
        broken = logits.clone()
        broken[1, ::stride] = value
        tokens = sample(broken, [usual, SamplingMetadata(sampling, 0, 3), usual])
        assert 0 <= tokens[1] < VOCAB and tokens[::2] == undisturbed[::2]

    check()
