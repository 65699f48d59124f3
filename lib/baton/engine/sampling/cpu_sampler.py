"""Samples a step's rows one at a time, on a CPU. It keeps the token counts of the penalised sequences."""

from collections.abc import Sequence

from torch import Tensor

from baton.engine.executor.input_batch import BatchSegment
from baton.engine.plan import SequenceParams
from baton.engine.sampling.logits_processing import apply_mask, banned_tokens
from baton.engine.sampling.penalties import SparsePenalties
from baton.engine.sampling.sampler import SamplingMetadata, sample, sample_with_confidence
from baton.protocol.job import SamplingParams

_FORCED = SamplingMetadata(SamplingParams(temperature=0), 0, 0)  # the cheapest row, for a token that a grammar forces


class CpuSampler:
    def __init__(self) -> None:
        self._penalties = SparsePenalties()

    def add(self, sequence: int, params: SequenceParams, history: tuple[list[int], list[int]] | None) -> None:
        if history and params.sampling.has_penalties:
            self._penalties.add(sequence, history[0] if params.sampling.repetition_penalty != 1 else [], history[1])

    def remove(self, sequence: int) -> None:
        self._penalties.remove(sequence)

    def sample_drafts(
        self, segments: Sequence[BatchSegment], logits: Tensor, rejected: Tensor | None, known: Sequence[list[int]]
    ) -> tuple[Tensor, list[float]]:
        rows, shifts = [], [0] * len(segments) if rejected is None else rejected.tolist()
        for segment, shift, drafts in zip(segments, shifts, known, strict=True):
            params = segment.params
            position = segment.start - shift + 1 + len(drafts) - params.prompt_length
            rows.append(SamplingMetadata(params.sampling, params.choice, position, segment.sequence, drafts))
        return sample_with_confidence(logits, rows, self._penalties)

    def sample(
        self, segments: Sequence[BatchSegment], inputs: Tensor, logits: Tensor, rejected: Tensor | None
    ) -> Tensor:
        rows: list[SamplingMetadata] = []
        forced: dict[int, int] = {}  # by row
        penalised: list[tuple[int, int, list[int]]] = []  # a sequence, its first row and its draft tokens
        for segment, shift in zip(
            segments, [0] * len(segments) if rejected is None else rejected.tolist(), strict=True
        ):
            if not segment.samples:
                continue
            params, known = segment.params, len(segment.tokens) - segment.drafts
            position, drafts = segment.start - shift + known - params.prompt_length, segment.tokens[known:]
            if params.sampling.has_penalties:
                penalised.append((segment.sequence, len(rows), drafts))
            for at in range(segment.drafts + 1):
                row = SamplingMetadata(params.sampling, params.choice, position + at, segment.sequence, drafts[:at])
                allowed = segment.allowed[at] if segment.allowed else None
                if isinstance(allowed, int):
                    forced[len(rows)], row = allowed, _FORCED
                elif allowed:
                    apply_mask(logits[len(rows)], banned_tokens(allowed, logits.shape[1]))
                rows.append(row)
        tokens = sample(logits, rows, self._penalties)
        if forced:
            tokens.numpy()[list(forced)] = list(forced.values())
        sampled = tokens.tolist()
        for sequence, first_row, drafts in penalised:
            for number, draft in enumerate([*drafts, None], first_row):
                self._penalties.count(sequence, sampled[number])
                if sampled[number] != draft:
                    break
        return tokens
