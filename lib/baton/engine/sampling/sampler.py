"""From logits to tokens, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

Sampling is Gumbel-max: argmax(score + noise) over the kept tokens, where score = (logit - max logit) / temperature. The
noise is a hash of (seed, choice, position, token), so it is the same in every batch, process and device, and rounding
changes the token only on a near tie. Each filter is a lower bound on the score, so equal scores stay or go together.
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.kernels.device import joined, upload
from baton.kernels.sampling import SortingFilters, TopKTopPFilters
from baton.protocol.job import SamplingParams

_LOWEST = torch.finfo(torch.float32).min


class SamplingMetadata(Struct, gc=False):
    """How to sample one row of logits."""

    sampling: SamplingParams
    choice: int
    position: int  # of the new token, within the answer
    sequence: int = 0  # whose token counts the penalties use
    drafts: Sequence[int] = ()  # that come before this row, and are not in those counts


class Penalties(Protocol):
    """Token counts by sequence: see `penalties.py`."""

    def add(self, sequence: int, prompt: list[int], answer: list[int]) -> None: ...

    def remove(self, sequence: int) -> None:
        """An unknown sequence is ignored."""

    def count(self, sequences: list[int], tokens: Tensor) -> None:
        """Appends a token to each of these answers. A sequence may be listed several times."""

    def apply(self, logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
        """Changes the float32 logits of the penalised rows in place."""


def sample(
    logits: Tensor,
    rows: Sequence[SamplingMetadata],
    filters: TopKTopPFilters | None = None,
    penalties: Penalties | None = None,
) -> Tensor:
    """One int64 token a row, on the device of `logits`, which may be overwritten. `filters` are the back end's own."""
    has_penalties = any(row.sampling.has_penalties for row in rows)
    if has_penalties or any(row.sampling.logit_bias for row in rows):
        logits = logits.float().contiguous()
        add_biases(logits, rows)
    if has_penalties:
        assert penalties
        penalties.apply(logits, rows)
    if logits.is_cpu and not filters:
        return sample_by_row(logits, rows)
    return sample_batched(logits, rows, filters or SortingFilters())


def add_biases(logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
    vocab = logits.shape[1]
    biases = [row.sampling.logit_bias for row in rows]
    if any(biases):
        tokens = joined(biases)
        cells = tokens + torch.from_numpy(np.arange(len(rows)).repeat([len(each) for each in biases])) * vocab
        known = (tokens >= 0) & (tokens < vocab)
        values = torch.from_numpy(np.fromiter(chain.from_iterable(each.values() for each in biases), np.float32))
        logits.view(-1).index_add_(0, upload(cells[known], logits.device), upload(values[known], logits.device))


def sample_by_row(logits: Tensor, rows: Sequence[SamplingMetadata]) -> Tensor:
    """For the CPU, where a row fits the cache and only its kept tokens need noise."""
    logits = logits.float()
    tokens = logits.numpy().argmax(axis=1)  # torch's argmax is not vectorised on the CPU
    for at, row in enumerate(rows):
        if row.sampling.temperature > 0:
            scores = scaled(logits[at], bounded(row.sampling.temperature))
            kept = np.flatnonzero(scores.numpy() >= row_floor(scores, row.sampling))
            noise = gumbel(torch.tensor(noise_key(row), dtype=torch.int32), torch.from_numpy(kept).int())
            tokens[at] = kept[(scores.numpy()[kept] + noise.numpy()).argmax()]
    return torch.from_numpy(tokens)


def sample_batched(logits: Tensor, rows: Sequence[SamplingMetadata], filters: TopKTopPFilters) -> Tensor:
    """For a GPU: no shape or branch depends on a value that lies on the device."""
    device = logits.device
    tokens = logits.argmax(dim=1)
    random = {at: row for at, row in enumerate(rows) if row.sampling.temperature > 0}
    if not random:
        return tokens
    indices = upload(joined([random]), device)
    samplings = [row.sampling for row in random.values()]
    temperatures = upload_floats((bounded(sampling.temperature) for sampling in samplings), device)
    scores = scaled(logits[indices].float(), temperatures[:, None])
    apply_filters(scores, samplings, filters)
    keys = upload(torch.tensor([noise_key(row) for row in random.values()], dtype=torch.int32), device)
    scores += gumbel(keys, torch.arange(logits.shape[1], dtype=torch.int32, device=device))
    return tokens.index_copy_(0, indices, scores.argmax(dim=1))


def scaled(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """Scores whose best is 0, and none of which is NaN."""
    finite = logits.nan_to_num(nan=_LOWEST)
    return finite.sub_(finite.amax(dim=-1, keepdim=True)).div_(temperature)


def row_floor(scores: Tensor, sampling: SamplingParams) -> float:
    """The lowest score that the filters keep."""
    floor, values = _min_p_floor(sampling), scores.numpy()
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


def apply_filters(scores: Tensor, samplings: Sequence[SamplingParams], filters: TopKTopPFilters) -> None:
    """Sets the scores under each row's `row_floor` to -inf. A filter runs only on the rows that ask for it."""
    device, vocab = scores.device, scores.shape[1]
    top_ks, top_ps = {}, {}
    for row, sampling in enumerate(samplings):
        if sampling.top_p * vocab <= 1:  # The best token alone reaches top-p.
            top_ks[row] = 1
            continue
        if 0 < sampling.top_k < vocab:
            top_ks[row] = sampling.top_k
        if sampling.top_p < 1:
            top_ps[row] = sampling.top_p
    if top_ks:
        rows = upload(joined([top_ks]), device)
        scores.index_copy_(0, rows, filters.top_k(scores[rows], list(top_ks.values())))
    if top_ps:
        rows = upload(joined([top_ps]), device)
        scores.index_copy_(0, rows, filters.top_p(scores[rows], list(top_ps.values())))
    if any(sampling.min_p for sampling in samplings):
        scores.masked_fill_(scores < upload_floats(map(_min_p_floor, samplings), device)[:, None], -math.inf)


def noise_key(row: SamplingMetadata) -> tuple[int, ...]:
    """Two signed 32-bit words."""
    counter = f"{row.sampling.seed} {row.choice} {row.position}".encode()
    return struct.unpack("<2i", hashlib.blake2b(counter, digest_size=8).digest())


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise [..., N] for keys [..., 2] and tokens [N], both int32, whose products wrap around."""
    bits = tokens ^ keys[..., :1]
    _scramble(bits)
    bits += keys[..., 1:]
    _scramble(bits)
    # The winners come from the uniform values nearest to 0, which is where float32 is finest.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _scramble(bits: Tensor) -> None:
    """Multiply and fold twice, by MurmurHash3's constants. The masks make the shifts logical."""
    for multiplier, shift in (0x85EBCA6B - 2**32, 13), (0xC2B2AE35 - 2**32, 16):
        bits *= multiplier
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)


def _min_p_floor(sampling: SamplingParams) -> float:
    return math.log(min(sampling.min_p, 1.0)) if sampling.min_p > 0 else -math.inf


def bounded(divisor: float) -> float:
    """Neither zero nor infinite in float32."""
    return min(max(divisor, 1e-30), 1e30)


def upload_floats(values: Iterable[float], device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.fromiter(values, np.float64)).float(), device)
