"""From logits to tokens, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

A draw is the kept token with the best score after adding Gumbel noise. The noise is a hash of (seed, choice, position,
token), so it is the same in every batch, process and device, and rounding changes a draw only on a near tie. Each
filter is a floor under the scores, so tokens of equal score are kept or dropped together.
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from baton.engine.plan import SamplingMetadata
from baton.kernels.device import joined, upload
from baton.kernels.sampling import Filters, SortingFilters
from baton.protocol.job import SamplingParams

_LOWEST = torch.finfo(torch.float32).min
_PENALISED_AT_ONCE = 1 << 18  # tokens of history, each of which takes about 50 bytes meanwhile
_LONG_PROMPT_TOKENS = 4096


def sample(logits: Tensor, draws: Sequence[SamplingMetadata], filters: Filters | None = None) -> Tensor:
    """One int64 token a row, on the device of `logits`, which may be overwritten. `filters` are the back end's own."""
    if any(draw.sampling.logit_bias or draw.sampling.penalised for draw in draws):
        logits = logits.float().contiguous()
        add_biases(logits, draws)
        apply_penalties(logits, draws)
    if logits.is_cpu and not filters:
        return draw_by_row(logits, draws)
    return draw_batched(logits, draws, filters or SortingFilters())


def add_biases(logits: Tensor, draws: Sequence[SamplingMetadata]) -> None:
    vocab = logits.shape[1]
    biases = [draw.sampling.logit_bias for draw in draws]
    if any(biases):
        tokens = joined(biases)
        cells = tokens + torch.from_numpy(np.arange(len(draws)).repeat([len(each) for each in biases])) * vocab
        known = (tokens >= 0) & (tokens < vocab)
        values = torch.from_numpy(np.fromiter(chain.from_iterable(each.values() for each in biases), np.float32))
        logits.view(-1).index_add_(0, upload(cells[known], logits.device), upload(values[known], logits.device))


def apply_penalties(logits: Tensor, draws: Sequence[SamplingMetadata]) -> None:
    """A token that occurs twice is assigned the same value twice, so only `index_add_` counts occurrences."""
    device, flat = logits.device, logits.view(-1)
    samplings = [draw.sampling for draw in draws]

    def locate(histories: Iterable[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
        for first, some in _in_batches(histories):
            numbers = np.arange(first, first + len(some)).repeat([len(each) for each in some])
            rows = upload(torch.from_numpy(numbers), device)
            yield rows, rows * logits.shape[1] + upload(joined(some), device)

    if any(sampling.repetition_penalty != 1 for sampling in samplings):
        penalties = _floats((_bounded(sampling.repetition_penalty) for sampling in samplings), device)
        for rows, cells in locate(_seen_tokens(draws)):
            seen, penalty = flat[cells], penalties[rows]
            flat[cells] = torch.where(seen < 0, seen * penalty, seen / penalty)
    if any(sampling.presence_penalty or sampling.frequency_penalty for sampling in samplings):
        presences = _floats((sampling.presence_penalty for sampling in samplings), device)
        frequencies = _floats((-sampling.frequency_penalty for sampling in samplings), device)
        for rows, cells in locate(draw.answer for draw in draws):
            flat[cells] -= presences[rows]
            flat.index_add_(0, cells, frequencies[rows])


def _seen_tokens(draws: Sequence[SamplingMetadata]) -> Iterator[list[int]]:
    """For each draw's repetition penalty. Neighbours that share a long prompt share the work of thinning it out."""
    prompt: list[int] = []
    distinct = prompt
    for draw in draws:
        if draw.sampling.repetition_penalty == 1:
            yield []
            continue
        if draw.prompt is not prompt:
            prompt = draw.prompt
            distinct = list(set(prompt)) if len(prompt) > _LONG_PROMPT_TOKENS else prompt
        yield distinct + draw.answer


def _in_batches(histories: Iterable[list[int]]) -> Iterator[tuple[int, list[list[int]]]]:
    """Runs of whole rows with about _PENALISED_AT_ONCE tokens, each with the number of its first row."""
    first, some, tokens = 0, [], 0
    for history in histories:
        some.append(history)
        if (tokens := tokens + len(history)) >= _PENALISED_AT_ONCE:
            yield first, some
            first, some, tokens = first + len(some), [], 0
    if some:
        yield first, some


def draw_by_row(logits: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """For the CPU, where a row fits the cache and only its kept tokens need noise."""
    logits = logits.float()
    tokens = logits.numpy().argmax(axis=1)  # torch's argmax is not vectorised on the CPU
    for row, draw in enumerate(draws):
        if draw.sampling.temperature > 0:
            scores = scaled(logits[row], _bounded(draw.sampling.temperature))
            kept = np.flatnonzero(scores.numpy() >= row_floor(scores, draw.sampling))
            noise = gumbel(torch.tensor(noise_key(draw), dtype=torch.int32), torch.from_numpy(kept).int())
            tokens[row] = kept[(scores.numpy()[kept] + noise.numpy()).argmax()]
    return torch.from_numpy(tokens)


def draw_batched(logits: Tensor, draws: Sequence[SamplingMetadata], filters: Filters) -> Tensor:
    """For a GPU: no shape or branch depends on a value that lies on the device."""
    device = logits.device
    tokens = logits.argmax(dim=1)
    random = {row: draw for row, draw in enumerate(draws) if draw.sampling.temperature > 0}
    if not random:
        return tokens
    rows = upload(joined([random]), device)
    samplings = [draw.sampling for draw in random.values()]
    temperatures = _floats((_bounded(sampling.temperature) for sampling in samplings), device)
    scores = scaled(logits[rows].float(), temperatures[:, None])
    apply_filters(scores, samplings, filters)
    keys = upload(torch.tensor([noise_key(draw) for draw in random.values()], dtype=torch.int32), device)
    scores += gumbel(keys, torch.arange(logits.shape[1], dtype=torch.int32, device=device))
    return tokens.index_copy_(0, rows, scores.argmax(dim=1))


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


def apply_filters(scores: Tensor, samplings: Sequence[SamplingParams], filters: Filters) -> None:
    """Drop what lies under each row's `row_floor`. A row meets only the filters that it asks for."""
    device, vocab = scores.device, scores.shape[1]
    counts, shares = {}, {}
    for row, sampling in enumerate(samplings):
        if sampling.top_p * vocab <= 1:  # the best token alone has that share
            counts[row] = 1
            continue
        if 0 < sampling.top_k < vocab:
            counts[row] = sampling.top_k
        if sampling.top_p < 1:
            shares[row] = sampling.top_p
    if counts:
        rows = upload(joined([counts]), device)
        scores.index_copy_(0, rows, filters.top_k(scores[rows], list(counts.values())))
    if shares:
        rows = upload(joined([shares]), device)
        scores.index_copy_(0, rows, filters.top_p(scores[rows], list(shares.values())))
    if any(sampling.min_p for sampling in samplings):
        scores.masked_fill_(scores < _floats(map(_min_p_floor, samplings), device)[:, None], -math.inf)


def noise_key(draw: SamplingMetadata) -> tuple[int, ...]:
    """Two signed 32-bit words."""
    counter = f"{draw.sampling.seed} {draw.choice} {draw.position}".encode()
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
    """Multiply and fold twice, by MurmurHash3's constants. The masks undo the sign that a shift drags in."""
    for multiplier, shift in (0x85EBCA6B - 2**32, 13), (0xC2B2AE35 - 2**32, 16):
        bits *= multiplier
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)


def _min_p_floor(sampling: SamplingParams) -> float:
    return math.log(min(sampling.min_p, 1.0)) if sampling.min_p > 0 else -math.inf


def _bounded(divisor: float) -> float:
    """Neither zero nor infinite in float32."""
    return min(max(divisor, 1e-30), 1e30)


def _floats(values: Iterable[float], device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.fromiter(values, np.float64)).float(), device)
