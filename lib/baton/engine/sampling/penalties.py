"""Repetition, presence and frequency penalties, from token counts that are kept between steps.

For a token that occurs in the prompt or the answer, and `count` times in the answer:

    logit = (logit * repetition if logit < 0 else logit / repetition) - presence * (count > 0) - frequency * count

A draft token is counted in a copy, for the rows that follow it. So a rejected one leaves nothing to roll back.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.sampling.sampler import SamplingMetadata, bounded, upload_floats
from baton.kernels.device import joined, upload

_ROWS_AT_ONCE = 32  # Each takes several temporary rows of the vocabulary's size.


def penalty_bytes(device: torch.device, sequences: int, vocab_size: int, context_tokens: int) -> int:
    """The most memory that the counts take."""
    return sequences * (8 * min(vocab_size, context_tokens) if device.type == "cpu" else 4 * vocab_size)


class DensePenalties:
    """For a GPU. Each sequence has a slot in one tensor, so no shape depends on a token and nothing is read back."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._shape = slots, vocab_size
        # 2 * (the count in the answer) + (1 if in the prompt). It is allocated for the first penalised sequence.
        self._counts = torch.empty(0, dtype=torch.int32, device=device)
        self._slots: dict[int, int] = {}  # by sequence
        self._free = list(range(slots))

    def add(self, sequence: int, prompt: list[int], answer: list[int]) -> None:
        if not len(self._counts):
            self._counts = self._counts.new_empty(self._shape)
        slot = self._slots[sequence] = self._free.pop()
        counts = self._counts[slot : slot + 1].zero_()
        counts.index_fill_(1, upload(joined([prompt]), counts.device), 1)
        _increment(counts, [0] * len(answer), upload(joined([answer]), counts.device))

    def remove(self, sequence: int) -> None:
        if sequence in self._slots:
            self._free.append(self._slots.pop(sequence))

    def count(self, sequences: list[int], tokens: Tensor) -> None:
        _increment(self._counts, [self._slots[each] for each in sequences], tokens)

    def apply(self, logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
        has_penalties, device = [at for at, row in enumerate(rows) if row.sampling.has_penalties], logits.device
        for first in range(0, len(has_penalties), _ROWS_AT_ONCE):
            some = [rows[at] for at in has_penalties[first : first + _ROWS_AT_ONCE]]
            indices = joined(
                [has_penalties[first : first + _ROWS_AT_ONCE], (self._slots[row.sequence] for row in some)]
            )
            targets, slots = upload(indices, device).view(2, -1)
            values, counts = logits[targets], self._counts[slots]
            if drafted := [at for at, row in enumerate(some) for _ in row.drafts]:
                _increment(counts, drafted, upload(joined(row.drafts for row in some), device))
            params = [row.sampling for row in some]
            if any(each.repetition_penalty != 1 for each in params):
                repetition = upload_floats((bounded(each.repetition_penalty) for each in params), device)[:, None]
                values = torch.where(values < 0, values * repetition, values / repetition).where(counts > 0, values)
            if any(each.presence_penalty or each.frequency_penalty for each in params):
                values -= upload_floats((each.presence_penalty for each in params), device)[:, None] * (counts > 1)
                values -= upload_floats((each.frequency_penalty for each in params), device)[:, None] * (counts >> 1)
            logits.index_copy_(0, targets, values)


def _increment(counts: Tensor, rows: list[int], tokens: Tensor) -> None:
    cells = upload(joined([rows]) * counts.shape[1], counts.device) + tokens
    counts.view(-1).index_add_(0, cells, torch.full_like(cells, 2, dtype=counts.dtype))


_Counts = tuple[NDArray[np.int32], NDArray[np.float32]]  # the distinct tokens in order, and their counts in the answer


class SparsePenalties:
    """For a CPU, where a pass over the whole vocabulary would cost far more than the tokens that have occurred."""

    def __init__(self) -> None:
        self._counts: dict[int, _Counts] = {}  # by sequence

    def add(self, sequence: int, prompt: list[int], answer: list[int]) -> None:
        history = joined([prompt, answer]).numpy()
        tokens = np.unique(history).astype(np.int32)
        counts = np.bincount(tokens.searchsorted(history[len(prompt) :]), minlength=len(tokens))
        self._counts[sequence] = tokens, counts.astype(np.float32)

    def remove(self, sequence: int) -> None:
        self._counts.pop(sequence, None)

    def count(self, sequences: list[int], tokens: Tensor) -> None:
        for sequence, token in zip(sequences, tokens.tolist(), strict=True):
            self._counts[sequence] = _with_token(self._counts[sequence], token)

    @np.errstate(all="ignore")
    def apply(self, logits: Tensor, rows: Sequence[SamplingMetadata]) -> None:
        for own, row in zip(logits.numpy(), rows, strict=True):
            if not (sampling := row.sampling).has_penalties:
                continue
            tokens, counts = self._counts[row.sequence]
            for token in row.drafts:
                tokens, counts = _with_token((tokens, counts), token)
            indices = tokens.astype(np.intp)
            values = own[indices]
            if (repetition := bounded(sampling.repetition_penalty)) != 1:
                # This picks the same value as a test of the sign, without a branch for each token.
                values = (np.minimum if repetition > 1 else np.maximum)(values * repetition, values / repetition)
            if sampling.presence_penalty:
                values -= np.float32(sampling.presence_penalty) * (counts > 0)
            if sampling.frequency_penalty:
                values -= sampling.frequency_penalty * counts
            own[indices] = values


def _with_token(old: _Counts, token: int) -> _Counts:
    """A copy, in which the answer has this token once more."""
    tokens, counts = old
    at = tokens.searchsorted(np.int32(token))
    if at < len(tokens) and tokens[at] == token:
        counts = counts.copy()
        counts[at] += 1
        return tokens, counts
    tokens = np.concatenate([tokens[:at], [token], tokens[at:]], dtype=np.int32)
    return tokens, np.concatenate([counts[:at], [1], counts[at:]], dtype=np.float32)
