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

from baton.engine.sampling.sampler import SamplingMetadata, bounded
from baton.kernels.device import joined


def penalty_bytes(device: torch.device, sequences: int, vocab_size: int, context_tokens: int) -> int:
    """The most memory that the counts take, and on a GPU the logit biases."""
    return sequences * (8 * min(vocab_size, context_tokens) if device.type == "cpu" else 8 * vocab_size)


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

    def count(self, sequence: int, token: int) -> None:
        """Appends a token to the answer."""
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
