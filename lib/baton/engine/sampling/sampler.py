"""From logits to tokens, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

Sampling is Gumbel-max: argmax(score + noise) over the kept tokens, where score = (logit - max logit) / temperature. The
noise is a hash of (seed, choice, position, token), so it is the same in every batch, process and device, and rounding
changes the token only on a near tie. Each filter is a lower bound on the score, so equal scores stay or go together.

This is the CPU's sampler, and it defines what a GPU's must draw.
"""

import hashlib
import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.device import joined
from baton.kernels.sampling import SCRAMBLE, gumbel, scaled
from baton.protocol.job import SamplingParams


class SamplingMetadata(Struct, gc=False):
    """How to sample one row of logits."""

    sampling: SamplingParams
    choice: int
    position: int  # of the new token, within the answer
    sequence: int = 0  # whose token counts the penalties use
    drafts: Sequence[int] = ()  # that come before this row, and are not in those counts


class Penalties(Protocol):
    def apply(self, logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
        """Changes the float32 logits of the penalised rows in place."""


def sample(logits: Tensor, rows: Sequence[SamplingMetadata], penalties: Penalties | None = None) -> Tensor:
    """One int64 token for each row of `logits`, which are in host memory and may be overwritten."""
    return sample_by_row(_adjusted(logits, rows, penalties), rows)


def sample_with_confidence(
    logits: Tensor, rows: Sequence[SamplingMetadata], penalties: Penalties
) -> tuple[Tensor, list[float]]:
    """The tokens of `sample`, and each one's softmax over logit + temperature * noise.

    A token that wins by far would also win under another model whose logits are close.
    """
    tokens, confidences = [], []
    for own, row in zip(_adjusted(logits, rows, penalties).float(), rows, strict=True):
        if (temperature := row.sampling.temperature) > 0:
            kept, draws = _draws(own, row)
            tokens.append(int(kept[draws.argmax()]))
            own = torch.from_numpy(draws) * bounded(temperature)
        else:
            tokens.append(int(own.numpy().argmax()))
        confidences.append(float(own.softmax(0).numpy().max()))
    return torch.tensor(tokens), confidences


def _adjusted(logits: Tensor, rows: Sequence[SamplingMetadata], penalties: Penalties | None) -> Tensor:
    has_penalties = any(row.sampling.has_penalties for row in rows)
    if has_penalties or any(row.sampling.logit_bias for row in rows):
        logits = logits.float().contiguous()
        add_biases(logits, rows)
    if has_penalties:
        assert penalties
        penalties.apply(logits, rows)
    return logits


def add_biases(logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
    vocab = logits.shape[1]
    biases = [row.sampling.logit_bias for row in rows]
    if any(biases):
        tokens = joined(biases)
        cells = tokens + torch.from_numpy(np.arange(len(rows)).repeat([len(each) for each in biases])) * vocab
        known = (tokens >= 0) & (tokens < vocab)
        values = torch.from_numpy(np.fromiter(chain.from_iterable(each.values() for each in biases), np.float32))
        logits.view(-1).index_add_(0, cells[known], values[known])


def sample_by_row(logits: Tensor, rows: Sequence[SamplingMetadata]) -> Tensor:
    """One row at a time, since a row fits the CPU cache and only its kept tokens need noise."""
    logits = logits.float()
    tokens = logits.numpy().argmax(axis=1)  # torch's argmax is not vectorised on the CPU
    for at, row in enumerate(rows):
        if row.sampling.temperature > 0:
            kept, draws = _draws(logits[at], row)
            tokens[at] = kept[draws.argmax()]
    return torch.from_numpy(tokens)


def _draws(logits: Tensor, row: SamplingMetadata) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """The tokens that the filters keep, and their score + noise."""
    scores = scaled(logits, bounded(row.sampling.temperature))
    kept = np.flatnonzero(scores.numpy() >= row_floor(scores, row.sampling))
    noise = gumbel(torch.tensor(noise_key(row), dtype=torch.int32), torch.from_numpy(kept).int())
    return kept, scores.numpy()[kept] + noise.numpy()


def row_floor(scores: Tensor, sampling: SamplingParams) -> float:
    """The lowest score that the filters keep."""
    floor, values = min_p_floor(sampling), scores.numpy()
    if 0 < sampling.top_k < len(values):
        last = np.partition(values, -sampling.top_k)[-sampling.top_k]
        floor, values = max(floor, float(last)), values[values >= last]
    if sampling.top_p < 1:
        weights = np.exp(values)
        total = float(weights.sum())
        # All the tokens under this weight add up to less than top-p drops, so they need no sorting.
        negligible = min((1 - sampling.top_p) * total / len(values), 1.0)
        best = np.sort(values[weights >= negligible])[::-1]
        reached = np.exp(best).cumsum(dtype=np.float64)
        floor = max(floor, float(best[reached[:-1].searchsorted(sampling.top_p * total)]))
    return floor


def stream_key(seed: int, choice: int) -> tuple[int, ...]:
    """Two signed 32-bit words."""
    return struct.unpack("<2i", hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())


def noise_key(row: SamplingMetadata) -> tuple[int, ...]:
    """Two hashes of the position: with the stream's key, and with its words swapped. A GPU computes the same."""
    first, second = stream_key(row.sampling.seed, row.choice)
    return _hashed(first, second, row.position), _hashed(second, first, row.position)


def _hashed(first_key: int, second_key: int, counter: int) -> int:
    """`hashed` for one value, without the cost of tensors."""
    bits = counter ^ first_key
    for addend in 0, second_key:
        bits += addend
        for multiplier, shift in SCRAMBLE:
            bits = bits * multiplier % 2**32
            bits ^= bits >> shift
    return (bits + 2**31) % 2**32 - 2**31


def min_p_floor(sampling: SamplingParams) -> float:
    return math.log(min(sampling.min_p, 1.0)) if sampling.min_p > 0 else -math.inf


def bounded(divisor: float) -> float:
    """Neither zero nor infinite in float32."""
    return min(max(divisor, 1e-30), 1e30)
