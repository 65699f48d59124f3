"""Carries out a step's plan: the model over the KV pool, then the sampler. On a GPU it never waits for the step."""

import logging
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.core.errors import BatonError
from baton.core.layout import KVLayout
from baton.engine.batch import joined, make_batch
from baton.engine.device import download, mark, upload
from baton.engine.graphs import DecodeGraphs
from baton.engine.hidden import Hidden, keep_hidden, no_hidden
from baton.engine.kernels.interface import AttentionShape, Recordable, Replayable
from baton.engine.model.decoder import Decoder
from baton.engine.plan import PENDING, Draw, LayerHooks, Segment, StepPlan, StepResult
from baton.engine.sampler import Filters, sample
from baton.engine.scoring import Scores, no_scores, prepare_draw_scores, score_prompts
from baton.engine.steering import LogitProcessor, Steering, load_processors
from baton.engine.tapes import DecodeTapes

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, model: Decoder, layout: KVLayout, pages: int, max_batch_tokens: int, max_requests: int) -> None:
        self.layout = layout
        self.pages = pages
        self.max_batch_tokens = max_batch_tokens
        self.kernels = model.kernels
        self._filters = model.kernels if isinstance(model.kernels, Filters) else None
        self._processors: Mapping[str, LogitProcessor] = load_processors()
        self._model = model
        self._device = model.kernels.device
        windows = frozenset(model.config.windows)
        self._shape = AttentionShape(model.config.heads, layout.kv_heads, layout.head_size, layout.page_size, windows)
        scratch_pages = 1 if isinstance(self.kernels, Replayable) else 0
        self.pool = allocate_pool(layout, pages + scratch_pages, self._device)
        self._replays = self._prepare_replays(min(max_requests, max_batch_tokens))
        self._drawn = torch.empty(0, dtype=torch.int64, device=self._device)  # by the previous launch
        self._drawn_rows: dict[int, int] = {}  # by sequence

    @torch.inference_mode()
    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        segments = plan.segments
        if not segments:
            return lambda: StepResult([])
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        draws = [segment.draws() for segment in segments]
        draw_ends = list(accumulate(map(len, draws)))
        tokens = self._tokens(segments, ends)
        wanted = upload(joined(range(end - len(own), end) for end, own in zip(ends, draws, strict=True)), self._device)
        logits, prompt_scores, hidden = self._forward(segments, tokens, wanted, hooks)
        self._drawn, scores, failures = self._draw(segments, draws, logits) if len(wanted) else (wanted, no_scores, {})
        self._drawn_rows = {each.sequence: end - 1 for each, end in zip(segments, draw_ends, strict=True) if each.draw}
        drawn = download(self._drawn)

        def result() -> StepResult:
            flat = drawn()
            by_segment = [flat[start:end] for start, end in pairwise([0, *draw_ends])]
            return StepResult(by_segment, scores(), prompt_scores(), hidden(), failures)

        return result

    def _prepare_replays(self, most_sequences: int) -> DecodeGraphs | DecodeTapes | None:
        if isinstance(self.kernels, Recordable):
            return DecodeTapes(self._model, self.kernels, self._shape, self.pool)
        if not isinstance(self.kernels, Replayable):
            return None
        try:
            return DecodeGraphs(self._model, self.kernels, self._shape, self.pool, most_sequences)
        except RuntimeError as error:
            log.error("CUDA GRAPHS COULD NOT BE CAPTURED, so decoding takes the slower path: %s", error)
            return None

    def _tokens(self, segments: Sequence[Segment], ends: list[int]) -> Tensor:
        tokens = upload(joined(segment.tokens for segment in segments), self._device)
        pending = [
            (end - 1, self._drawn_rows[segment.sequence])
            for segment, end in zip(segments, ends, strict=True)
            if segment.tokens == [PENDING]
        ]
        if pending:
            targets, sources = upload(joined(pending), self._device).view(-1, 2).unbind(1)
            tokens[targets] = self._drawn[sources]
        return tokens

    def _forward(
        self, segments: Sequence[Segment], tokens: Tensor, wanted: Tensor, hooks: LayerHooks | None
    ) -> tuple[Tensor, Scores, Hidden]:
        """The logits of the wanted rows, the prompts' scores, and the hidden states that are asked for."""
        only_logits = not any(segment.scored or segment.hidden_states for segment in segments)
        if hooks is None and only_logits and self._replays and self._replays.covers(segments):
            return self._replays.replay(segments, tokens, wanted), no_scores, no_hidden
        if only_logits:
            return self._logits(self._states(segments, tokens, wanted, hooks)), no_scores, no_hidden
        starts = accumulate((len(segment.tokens) for segment in segments[:-1]), initial=0)
        rows = joined([start + row for row, _ in each.scored] for start, each in zip(starts, segments, strict=True))
        states = self._states(segments, tokens, torch.cat([wanted, upload(rows, self._device)]), hooks)
        scores = score_prompts(segments, states[len(wanted) :], self._model.head)
        return self._logits(states[: len(wanted)]), scores, keep_hidden(segments, states)

    def _states(self, segments: Sequence[Segment], tokens: Tensor, wanted: Tensor, hooks: LayerHooks | None) -> Tensor:
        attention = self.kernels.attention(self._shape, make_batch(segments, self.layout.page_size))
        embeddings = self._model.embed(tokens)
        if hooks is None:
            return self._model.states(embeddings, attention, self.pool, wanted)

        def after_layer(layer: int) -> None:
            hooks.after_layer(layer, mark(self._device))

        return self._model.states(embeddings, attention, self.pool, wanted, hooks.before_layer, after_layer)

    def _logits(self, states: Tensor) -> Tensor:
        return self._model.head(states) if len(states) else states

    def _draw(
        self, segments: Sequence[Segment], draws: list[list[Draw]], logits: Tensor
    ) -> tuple[Tensor, Scores, dict[int, str]]:
        score = prepare_draw_scores(segments, map(len, draws), logits)  # first, since sampling overwrites the logits
        steering = Steering(segments, draws, logits, self._processors)
        tokens = steering.with_forced(sample(logits, steering.draws, self._filters))
        return tokens, score(tokens), steering.failures


def allocate_pool(layout: KVLayout, pages: int, device: torch.device) -> Tensor:
    shape = layout.layers, pages, 2, layout.kv_heads, layout.page_size, layout.head_size
    dtype = getattr(torch, layout.dtype)
    size = pages * layout.page_bytes
    try:
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        # A private anonymous mapping is page-aligned, and takes memory only where it has been written.
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has it, where it takes a fifth off decode attention
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=dtype).view(shape)
    except (OSError, OverflowError, torch.OutOfMemoryError):
        raise BatonError(f"A KV pool of {size >> 20} MiB does not fit on {device}: lower kvCacheTokens") from None
