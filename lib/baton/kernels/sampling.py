"""Sampling a whole batch on a device: what a step sends there, the noise, and the plain torch form.

`engine/sampling/sampler.py` defines the result. Here no shape or branch depends on a value that lies on the device.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LOWEST = torch.finfo(torch.float32).min
NONE = -1  # in a column that names a slot, a mask or a token
SCRAMBLE = (0x85EBCA6B, 13), (0xC2B2AE35, 16)  # MurmurHash3's multipliers and shifts

_ROWS_AT_ONCE = 32  # Each takes several temporary rows of the vocabulary's size.


class Column(IntEnum):
    """The sampling metadata of one row of logits, as indices of 32-bit words."""

    # These are the same in all of a sequence's steps. The first six are float32.
    TEMPERATURE = 0  # 0 is greedy
    TOP_P = 1
    LOG_MIN_P = 2
    REPETITION = 3
    PRESENCE = 4
    FREQUENCY = 5
    TOP_K = 6  # 0, or less than the vocabulary
    KEY = 7  # two words, hashed from the seed and the choice
    COUNTS_SLOT = 9
    BIAS_SLOT = 10
    POSITION = 11  # of the new token within the answer, if no draft token in flight was rejected
    SEGMENT = 12  # its index in `rejected`
    FIRST_DRAFT = 13  # the index in `inputs` of its segment's first draft token
    DRAFTS_BEFORE = 14  # how many of those come before this row
    MASK = 15  # its index in `masks`
    FORCED = 16  # the only token that a grammar allows


COLUMNS = max(Column) + 1


class SamplerInputs(NamedTuple):
    """All tensors are contiguous, and on the device of the logits."""

    host_rows: NDArray[np.int32]  # [rows, COLUMNS]. The rows of a segment are adjacent and in order.
    rows: Tensor  # the same
    inputs: Tensor  # the step's int64 tokens
    rejected: Tensor | None  # int32 [segments]
    masks: Tensor  # uint8 [masks, ceil(vocabulary / 8)], with token 0 in the lowest bit. A set bit allows the token.
    biases: Tensor  # float32 [slots, vocabulary]
    counts: Tensor  # int32 [slots, vocabulary]: 2 * (the count in the answer) + (1 if in the prompt)

    def uses(self, column: Column) -> bool:
        return bool(self.host_rows[:, column].max() > NONE)


SamplerKernel = Callable[[Tensor, SamplerInputs], Tensor]
"""From logits [rows, vocabulary], which it leaves as they are, to an int64 token for each row.

It adds the tokens that will be accepted to `counts`: a segment's first, and each that follows correct draft tokens.
"""


@runtime_checkable
class SupportsFusedSampler(Protocol):
    def sampler(self) -> SamplerKernel: ...


def hashed(keys: Tensor, counters: Tensor) -> Tensor:
    """32 random bits [..., N] for keys [..., 2] and counters [..., N], both int32, whose products wrap around."""
    bits = counters ^ keys[..., :1]
    _scramble(bits)
    bits += keys[..., 1:]
    _scramble(bits)
    return bits


def _scramble(bits: Tensor) -> None:
    """The masks make the shifts logical."""
    for multiplier, shift in SCRAMBLE:
        bits *= multiplier - 2**32
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)


def gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    """Standard Gumbel noise [..., N] for keys [..., 2] and tokens [N]."""
    # The winners come from the uniform values nearest to 0, which is where float32 is finest.
    uniform = hashed(keys, tokens).bitwise_and_(2**31 - 1).float().add_(0.5).mul_(2.0**-31).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def scaled(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """(logits - their maximum) / temperature, with NaN counted as the lowest logit."""
    finite = logits.nan_to_num(nan=LOWEST)
    return finite.sub_(finite.amax(dim=-1, keepdim=True)).div_(temperature)


def torch_sample(logits: Tensor, step: SamplerInputs) -> Tensor:
    """The `SamplerKernel` of a back end that has none of its own. It sorts."""
    parts = []
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        some = slice(first, first + _ROWS_AT_ONCE)
        part = step._replace(host_rows=step.host_rows[some], rows=step.rows[some])
        parts.append(_draw(_adjusted(logits[some], part), part))
    forced = step.rows[:, Column.FORCED].long()
    tokens = forced.where(forced > NONE, torch.cat(parts))
    if step.uses(Column.COUNTS_SLOT):
        _count_accepted(tokens, step)
    return tokens


def _adjusted(logits: Tensor, step: SamplerInputs) -> Tensor:
    """The logits after the grammar mask, the logit bias and the penalties."""
    ints, floats = step.rows.T[..., None], step.rows.view(torch.float32).T[..., None]

    def own_rows(table: Tensor, column: Column, otherwise: int) -> Tensor:
        return table[step.rows[:, column].clamp(min=0)].where(ints[column] > NONE, otherwise)

    if step.uses(Column.MASK):
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        allowed = (own_rows(step.masks, Column.MASK, 255)[..., None] >> shifts & 1).flatten(1)
        logits = logits.masked_fill(allowed[:, : logits.shape[1]] == 0, -math.inf)
    if step.uses(Column.BIAS_SLOT):
        logits = logits + own_rows(step.biases, Column.BIAS_SLOT, 0)
    if step.uses(Column.COUNTS_SLOT):
        counts, logits = own_rows(step.counts, Column.COUNTS_SLOT, 0), logits.float()
        drafts, before = _drafts_before(step)
        counts.scatter_add_(1, drafts, 2 * before.int())
        repetition = floats[Column.REPETITION]
        logits = torch.where(logits < 0, logits * repetition, logits / repetition).where(counts > 0, logits)
        logits = logits - floats[Column.PRESENCE] * (counts > 1) - floats[Column.FREQUENCY] * (counts >> 1)
    return logits


def _drafts_before(step: SamplerInputs) -> tuple[Tensor, Tensor]:
    """The draft tokens before each row, padded to [rows, the most], and which of them are not padding."""
    numbers = torch.arange(int(step.host_rows[:, Column.DRAFTS_BEFORE].max()), device=step.rows.device)
    before = numbers < step.rows[:, Column.DRAFTS_BEFORE, None]
    return step.inputs[(step.rows[:, Column.FIRST_DRAFT, None] + numbers) * before], before


def _draw(logits: Tensor, step: SamplerInputs) -> Tensor:
    ints, floats = step.rows.T[..., None], step.rows.view(torch.float32).T[..., None]
    best, host_floats = logits.argmax(dim=1), step.host_rows.view(np.float32)
    if not host_floats[:, Column.TEMPERATURE].any():
        return best
    random = floats[Column.TEMPERATURE] > 0
    scores, floors = scaled(logits.float(), floats[Column.TEMPERATURE].where(random, 1)), floats[Column.LOG_MIN_P]
    if step.host_rows[:, Column.TOP_K].any() or (host_floats[:, Column.TOP_P] < 1).any():
        ordered = scores.sort(dim=1, descending=True).values
        kth = ordered.gather(1, (ints[Column.TOP_K].long() - 1) % scores.shape[1])
        reached = ordered.exp().where(ordered >= kth, 0).cumsum(dim=1)
        ranks = (reached[:, :-1] < floats[Column.TOP_P] * reached[:, -1:]).sum(dim=1, keepdim=True)
        floors = floors.maximum(ordered.gather(1, ranks).where(floats[Column.TOP_P] < 1, kth))
    positions = ints[Column.POSITION]
    if step.rejected is not None:
        positions = positions - step.rejected[ints[Column.SEGMENT]]
    keys = step.rows[:, Column.KEY : Column.KEY + 2]
    keys = torch.cat([hashed(keys, positions), hashed(keys.flip(1), positions)], dim=1)
    noise = gumbel(keys, torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device))
    return noise.add_(scores).masked_fill_(scores < floors, -math.inf).argmax(dim=1).where(random[:, 0], best)


def _count_accepted(tokens: Tensor, step: SamplerInputs) -> None:
    (drafts, before), slots = _drafts_before(step), step.rows[:, Column.COUNTS_SLOT].long()
    first_rows = torch.arange(len(tokens), device=tokens.device) - step.rows[:, Column.DRAFTS_BEFORE]
    sampled = tokens[(first_rows[:, None] + torch.arange(drafts.shape[1], device=tokens.device)) * before]
    accepted = ((sampled == drafts) | ~before).all(dim=1) & (slots > NONE)
    step.counts.view(-1).index_add_(0, slots.clamp(min=0) * step.counts.shape[1] + tokens, 2 * accepted.int())
