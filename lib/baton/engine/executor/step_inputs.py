"""A step's input tokens, put together on the device so that the host need not know what the last step sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import sub

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.engine.plan import PENDING, SequenceSegment
from baton.kernels.device import upload
from baton.layers.parallel import TensorParallelGroup

_Indices = NDArray[np.int64]


@dataclass(slots=True)
class SampledTokens:
    segments: Sequence[SequenceSegment]
    bounds: list[int]  # Segment s sampled tokens[bounds[s] : bounds[s + 1]].
    tokens: Tensor  # on the device
    inputs: Tensor  # the tokens that the step computed, with its draft tokens


@dataclass(slots=True)
class StepInputs:
    """The tensors are on the device."""

    tokens: Tensor
    logit_rows: Tensor  # the rows to sample after
    rejected: Tensor | None  # int32, for each segment: how many of its `unverified` draft tokens were rejected
    bounds: list[int]  # Segment s has logit_rows[bounds[s] : bounds[s + 1]].


def sample_bounds(segments: Sequence[SequenceSegment]) -> list[int]:
    return list(accumulate([each.samples + each.drafts for each in segments], initial=0))


def step_inputs(
    segments: Sequence[SequenceSegment], last: SampledTokens | None, tp: TensorParallelGroup, device: torch.device
) -> StepInputs:
    """Makes at most one upload. Only rank 0 has `last`, and it broadcasts what depends on that."""
    lists, bounds = [each.tokens for each in segments], sample_bounds(segments)
    if last and _is_last_samples(segments, lists, bounds, last):
        return StepInputs(tp.broadcast(last.tokens), torch.arange(len(lists), device=device), None, bounds)
    tokens = np.fromiter(chain.from_iterable(lists), np.int64)
    pending_rows = np.flatnonzero(tokens == PENDING)
    unverified = [each.unverified for each in segments] if len(pending_rows) else []
    follows_drafts = any(unverified)
    # The first part is what every rank needs from rank 0: the tokens, then any counts of rejected draft tokens.
    shared = np.concatenate([tokens, unverified]) if follows_drafts else tokens
    arrays = [shared, _logit_rows(lists, bounds, len(tokens))]
    if len(pending_rows) and not tp.rank:
        assert last, "A PENDING token needs a step before it"
        arrays += [pending_rows, *_pending_sources(segments, last, follows_drafts)]
    uploaded = upload(torch.from_numpy(np.concatenate(arrays)), device)
    head, logit_rows, *indices = uploaded.split_with_sizes([len(each) for each in arrays])
    if last and indices:
        _resolve_pending(head, len(tokens), last, *indices)
    if len(pending_rows):
        tp.broadcast(head)
    if follows_drafts:
        return StepInputs(head[: len(tokens)], logit_rows, head[len(tokens) :].int(), bounds)
    return StepInputs(head, logit_rows, None, bounds)


def _is_last_samples(
    segments: Sequence[SequenceSegment], lists: list[list[int]], bounds: list[int], last: SampledTokens
) -> bool:
    """Whether the step's tokens are just the last step's samples, as they are until a sequence joins or leaves."""
    return (
        bounds == last.bounds
        and lists.count([PENDING]) == len(lists) == bounds[-1]
        and [each.sequence for each in segments] == [each.sequence for each in last.segments]
    )


def _logit_rows(lists: list[list[int]], bounds: list[int], rows: int) -> _Indices:
    """The rows whose logits are sampled, which are the last of each segment."""
    if bounds[-1] == rows:
        return np.arange(rows)
    unsampled = list(map(sub, accumulate(map(len, lists)), bounds[1:]))  # up to the end of each segment
    return np.arange(bounds[-1]) + np.array(unsampled, np.int64).repeat(np.diff(bounds))


def _pending_sources(segments: Sequence[SequenceSegment], last: SampledTokens, follows_drafts: bool) -> list[_Indices]:
    """For each PENDING token, the row of its sequence's last sample. After draft tokens, also what verifies them."""
    numbers = [each.sequence for each in last.segments]
    ends = dict(zip(numbers, last.bounds[1:], strict=True))
    sources = np.array([ends[each.sequence] for each in segments if each.tokens[0] == PENDING]) - 1
    if not follows_drafts:
        return [sources]
    input_ends = dict(zip(numbers, accumulate(len(each.tokens) for each in last.segments), strict=True))
    pending = [at for at, each in enumerate(segments) if each.tokens[0] == PENDING]
    counts = np.array([segments[at].unverified for at in pending])
    first_drafts = np.array([input_ends[segments[at].sequence] for at in pending]) - counts
    firsts, offsets = sources - counts, np.arange(counts.max())
    real = offsets < counts[:, None]  # The rest pads each sequence's draft tokens to the most.
    sample_rows, draft_rows = ((each[:, None] + offsets) * real for each in (firsts, first_drafts))
    return [firsts, np.array(pending), sample_rows.ravel(), draft_rows.ravel(), real.ravel().astype(np.int64)]


def _resolve_pending(
    head: Tensor, rows: int, last: SampledTokens, targets: Tensor, sources: Tensor, *verify: Tensor
) -> None:
    """Replaces each PENDING token with the sample that follows its sequence's accepted draft tokens.

    A draft token is accepted if it and all before it equal their samples.
    """
    if verify:
        segments, sample_rows, draft_rows, real = verify
        equal = last.tokens.index_select(0, sample_rows) == last.inputs.index_select(0, draft_rows)
        accepted = (equal * real).view(len(sources), -1).cumprod(1).sum(1)
        head[rows:].index_add_(0, segments, accepted, alpha=-1)
        sources = sources + accepted
    head.index_copy_(0, targets, last.tokens.index_select(0, sources))
