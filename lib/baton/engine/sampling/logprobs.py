"""Logprobs of sampled tokens and of prompts. Nothing here waits for a GPU until they are read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.kv_cache.sizing import PROMPT_LOGPROB_ROWS
from baton.kernels.device import download, joined, upload
from baton.protocol.job import LogprobEntry

LOWEST_LOGPROB = -9999.0  # stands for all below it, since JSON has no infinity

Logprobs = Callable[[], dict[int, list[LogprobEntry]]]
"""Waits until they have reached the host, and returns them by sequence. `dict` stands for none."""


def prepare_logprobs(segments: Sequence[BatchSegment], logits: Tensor) -> Callable[[Tensor], Logprobs]:
    """Copies the rows whose segments ask for logprobs. The result takes the sampled tokens of all rows."""
    if not any(each.samples for each in segments if each.params.top_logprobs is not None):
        return lambda _: dict
    by_row = [each for each in segments for _ in range(each.samples + each.drafts)]
    asking = {row: each for row, each in enumerate(by_row) if each.params.top_logprobs is not None}
    rows = upload(joined([asking]), logits.device)
    logprobs, owners = _log_softmax(logits[rows]), list(asking.values())
    return lambda tokens: _by_sequence(owners, [_gather(logprobs, tokens[rows], owners)])


def prompt_logprobs(segments: Sequence[BatchSegment], states: Tensor, lm_head: Callable[[Tensor], Tensor]) -> Logprobs:
    """`states` has a row for each logprob that is asked for. They go in slices, as all logits could take gigabytes."""
    owners = [each for each in segments for _ in each.prompt_logprobs]
    tokens = upload(joined([token for _, token in each.prompt_logprobs] for each in segments), states.device)
    slices = [slice(start, start + PROMPT_LOGPROB_ROWS) for start in range(0, len(owners), PROMPT_LOGPROB_ROWS)]
    parts = [_gather(_log_softmax(lm_head(states[rows])), tokens[rows], owners[rows]) for rows in slices]
    return _by_sequence(owners, parts)


def _log_softmax(logits: Tensor) -> Tensor:
    """A new tensor, finite even if the logits are not."""
    return logits.float().log_softmax(dim=1).nan_to_num_(nan=LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def _gather(logprobs: Tensor, tokens: Tensor, owners: list[BatchSegment]) -> Callable[[], list[LogprobEntry]]:
    """Starts to download each row's logprob of its token, and its top logprobs."""
    counts = [owner.params.top_logprobs or 0 for owner in owners]
    top = logprobs.topk(min(max(counts), logprobs.shape[1]))
    values = download(torch.cat([logprobs.gather(1, tokens[:, None]), top.values], dim=1))
    top_tokens = download(top.indices)

    def read() -> list[LogprobEntry]:
        rows = zip(values(), top_tokens(), counts, strict=True)
        return [LogprobEntry(own, list(zip(ids, rest, strict=True))[:count]) for (own, *rest), ids, count in rows]

    return read


def _by_sequence(owners: list[BatchSegment], parts: list[Callable[[], list[LogprobEntry]]]) -> Logprobs:
    def read() -> dict[int, list[LogprobEntry]]:
        entries = defaultdict(list)
        for owner, entry in zip(owners, chain.from_iterable(part() for part in parts), strict=True):
            entries[owner.sequence].append(entry)
        return dict(entries)

    return read
