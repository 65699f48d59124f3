"""Samples a step's tokens: logit processors, grammar masks, then the sampler. It keeps what those need between steps.

A sequence's history arrives once, with its first segment. After that it grows from each step's input tokens, which are
already on the device. So a penalised sequence can be planned before its last token has reached the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import StepPlan
from baton.engine.sampling.logits_processing import apply_mask, apply_processor, banned_tokens, load_processors
from baton.engine.sampling.logprobs import Logprobs, prepare_logprobs
from baton.engine.sampling.penalties import DensePenalties, SparsePenalties
from baton.engine.sampling.sampler import Penalties, SamplingMetadata, sample
from baton.kernels.device import joined, upload
from baton.kernels.interface import Kernels
from baton.kernels.sampling import TopKTopPFilters
from baton.protocol.job import SamplingParams

_FORCED = SamplingMetadata(SamplingParams(temperature=0), 0, 0)  # the cheapest row, for a token that a grammar forces


@dataclass(slots=True)
class _History:
    length: int  # of the prompt and the answer, as far as they are known here
    prompt: list[int]  # This and `answer` are kept only for a logit processor.
    answer: list[int]
    drafts: Sequence[int] = ()  # of its last step. The next segment's start shows how many were accepted.


class BatchSampler:
    def __init__(self, kernels: Kernels, max_requests: int, vocab_size: int) -> None:
        self._device, self._max_requests, self._vocab_size = kernels.device, max_requests, vocab_size
        self._filters = kernels if isinstance(kernels, TopKTopPFilters) else None
        self._processors = load_processors()
        self.clear()

    def clear(self) -> None:
        """Forgets every sequence, and frees the penalty counts."""
        self._histories: dict[int, _History] = {}
        sparse = self._device.type == "cpu" and not self._filters
        self._penalties: Penalties = (
            SparsePenalties() if sparse else DensePenalties(self._max_requests, self._vocab_size, self._device)
        )

    def update(self, plan: StepPlan) -> None:
        new = [each for each in plan.segments if each.params is not None]
        for number in [*plan.finished, *[each.sequence for each in new]]:
            if self._histories.pop(number, None):
                self._penalties.remove(number)
        for segment in new:
            if segment.history and segment.params:
                (prompt, answer), sampling = segment.history, segment.params.sampling
                kept = (prompt, list(answer)) if segment.params.processor else ([], [])
                self._histories[segment.sequence] = _History(len(prompt) + len(answer), *kept)
                if sampling.has_penalties:
                    self._penalties.add(segment.sequence, prompt if sampling.repetition_penalty != 1 else [], answer)

    def sample(
        self, segments: Sequence[BatchSegment], inputs: Tensor, logits: Tensor
    ) -> tuple[Tensor, Logprobs, dict[int, str]]:
        """Returns a token for each row of `logits`, their logprobs, and why any sequence's processor failed."""
        logprobs_of = prepare_logprobs(segments, logits)  # first, since all that follows overwrites the logits
        if self._histories:
            self._extend_histories(segments, inputs)
        rows: list[SamplingMetadata] = []
        forced: dict[int, int] = {}  # by row
        failures: dict[int, str] = {}
        for segment in segments:
            if not segment.samples:
                continue
            params, known = segment.params, len(segment.tokens) - segment.drafts
            position = segment.start + known - params.prompt_length
            for at in range(segment.drafts + 1):
                drafts = segment.tokens[known : known + at] if at else ()
                row = SamplingMetadata(params.sampling, params.choice, position + at, segment.sequence, drafts)
                allowed = segment.allowed[at] if segment.allowed else None
                if isinstance(allowed, int):
                    forced[len(rows)], row = allowed, _FORCED
                elif (allowed or params.processor) and (why := self._process(segment, row, allowed, logits[len(rows)])):
                    failures[segment.sequence] = why
                rows.append(row)
        tokens = sample(logits, rows, self._filters, self._penalties)
        if forced:
            targets, values = upload(joined([forced, forced.values()]), self._device).view(2, -1)
            tokens[targets] = values
        return tokens, logprobs_of(tokens), failures

    def _extend_histories(self, segments: Sequence[BatchSegment], inputs: Tensor) -> None:
        """Adds what each sequence's last step produced: its accepted draft tokens, then this step's input token."""
        accepted: list[tuple[int, int]] = []  # (sequence, token)
        input_rows: dict[int, int] = {}  # by sequence
        first_row = 0
        for segment in segments:
            if segment.samples and (history := self._histories.get(segment.sequence)):
                known = len(segment.tokens) - segment.drafts
                if (new := segment.start + known - history.length) > 0:
                    history.length += new
                    if segment.params.processor:  # Its input token is never PENDING.
                        history.answer += [*history.drafts[: new - 1], segment.tokens[known - 1]]
                    if segment.params.sampling.has_penalties:
                        accepted += [(segment.sequence, token) for token in history.drafts[: new - 1]]
                        input_rows[segment.sequence] = first_row + known - 1
                history.drafts = segment.tokens[known:]
            first_row += len(segment.tokens)
        if input_rows:
            tokens = inputs[upload(joined([input_rows.values()]), self._device)]
            if accepted:
                tokens = torch.cat([tokens, upload(joined([(token for _, token in accepted)]), self._device)])
            self._penalties.count([*input_rows, *(sequence for sequence, _ in accepted)], tokens)

    def _process(self, segment: BatchSegment, row: SamplingMetadata, mask: bytes | None, logits: Tensor) -> str | None:
        """Applies the logit processor and the grammar mask to one row. Returns why the processor failed, if it did."""
        banned, failure = banned_tokens(mask, len(logits)) if mask else None, None
        if spec := segment.params.processor:
            history = self._histories[segment.sequence]
            tokens = list(history.prompt), [*history.answer, *row.drafts]
            failure = apply_processor(self._processors, spec, *tokens, banned, logits)
        if banned is not None:
            apply_mask(logits, banned)
        return failure
