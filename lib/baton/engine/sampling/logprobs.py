"""From logits to Scores. Nothing here waits for a GPU until the scores are read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from baton.engine.kv_cache.sizing import SCORED_ROWS
from baton.engine.plan import Segment
from baton.kernels.device import download, joined, upload
from baton.protocol.job import LogprobEntry

LOWEST_LOGPROB = -9999.0  # stands for all below it, since JSON has no infinity

Scores = Callable[[], dict[int, list[LogprobEntry]]]
"""Waits until they have reached the host, and gives them by sequence."""


def no_scores() -> dict[int, list[LogprobEntry]]:
    return {}


def prepare_draw_scores(
    segments: Sequence[Segment], draws: Iterable[int], logits: Tensor
) -> Callable[[Tensor], Scores]:
    """Copy the rows of the segments that ask, given how many each has. The result takes all the drawn tokens."""
    if all(segment.alternatives is None for segment in segments):
        return lambda _: no_scores
    owners = [segment for segment, count in zip(segments, draws, strict=True) for _ in range(count)]
    asking = {row: owner for row, owner in enumerate(owners) if owner.alternatives is not None}
    if not asking:
        return lambda _: no_scores
    rows = upload(joined([asking]), logits.device)
    logprobs, owners = _logprobs(logits[rows]), list(asking.values())
    return lambda tokens: _by_sequence(owners, [_score(logprobs, tokens[rows], owners)])


def score_prompts(segments: Sequence[Segment], states: Tensor, head: Callable[[Tensor], Tensor]) -> Scores:
    """`states` has a row for each that the segments want scored. All their logits at once could take gigabytes."""
    owners = [segment for segment in segments for _ in segment.scored]
    tokens = upload(joined([token for _, token in segment.scored] for segment in segments), states.device)
    slices = [slice(start, start + SCORED_ROWS) for start in range(0, len(owners), SCORED_ROWS)]
    return _by_sequence(owners, [_score(_logprobs(head(states[rows])), tokens[rows], owners[rows]) for rows in slices])


def _logprobs(logits: Tensor) -> Tensor:
    """A new tensor, finite even if the logits are not."""
    return logits.float().log_softmax(dim=1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def _score(logprobs: Tensor, tokens: Tensor, owners: list[Segment]) -> Callable[[], list[LogprobEntry]]:
    counts = [owner.alternatives or 0 for owner in owners]
    best = logprobs.topk(min(max(counts), logprobs.shape[1]))
    values = download(torch.cat([logprobs.gather(1, tokens[:, None]), best.values], dim=1))
    likeliest = download(best.indices)

    def read() -> list[LogprobEntry]:
        rows = zip(values(), likeliest(), counts, strict=True)
        return [LogprobEntry(own, list(zip(ids, rest, strict=True))[:count]) for (own, *rest), ids, count in rows]

    return read


def _by_sequence(owners: list[Segment], parts: list[Callable[[], list[LogprobEntry]]]) -> Scores:
    def read() -> dict[int, list[LogprobEntry]]:
        scores = defaultdict(list)
        for owner, score in zip(owners, chain.from_iterable(part() for part in parts), strict=True):
            scores[owner.sequence].append(score)
        return dict(scores)

    return read
