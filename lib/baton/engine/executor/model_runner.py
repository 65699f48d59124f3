"""Carries out a step's plan: the model over the KV pool, then the sampler. On a GPU it never waits for the step."""

import logging
import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.engine.executor.batch import joined, make_batch
from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.cuda_graphs import CudaGraphs
from baton.engine.executor.hidden_states import Hidden, keep_hidden, no_hidden
from baton.engine.executor.multimodal import MultimodalEncoder
from baton.engine.lora.model import LoRAModel
from baton.engine.plan import PENDING, LayerHooks, SamplingMetadata, Segment, StepPlan, StepResult
from baton.engine.sampling.logits_processing import LogitProcessor, LogitsProcessing, load_processors
from baton.engine.sampling.logprobs import Scores, no_scores, prepare_draw_scores, score_prompts
from baton.engine.sampling.sampler import Filters, sample
from baton.kernels.device import download, mark, upload
from baton.kernels.interface import AttentionShape, SupportsCpuGraphs, SupportsCudaGraphs
from baton.layers.weights import Readers
from baton.models.config import ModelConfig
from baton.models.llama import Decoder
from baton.protocol.kv_cache_spec import FP8_KV, KVCacheSpec
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

_Replays = CudaGraphs | CpuGraphs | None
_CAPTURE_SECONDS = 300.0


class ModelRunner:
    """Every rank of a worker launches the same plans. Only the first draws tokens, and has a result."""

    def __init__(
        self,
        model: Decoder,
        layout: KVCacheSpec,
        pages: int,
        max_batch_tokens: int,
        max_requests: int,
        max_adapters: int = 4,
        spare_bytes: int = 0,
    ) -> None:
        """`layout` is that of all the ranks' KV together. `spare_bytes` is what is left beside a full pool."""
        self.spare_bytes = spare_bytes
        self.layout = layout
        self.pages = pages
        self.max_batch_tokens = max_batch_tokens
        self.kernels = model.kernels
        self.config = model.config
        self.dtype: torch.dtype = getattr(torch, layout.model_dtype or layout.dtype)
        self.adapters = LoRAModel(model, self.dtype, max_adapters, max_batch_tokens)
        self._filters = model.kernels if isinstance(model.kernels, Filters) else None
        self._processors: Mapping[str, LogitProcessor] = load_processors()
        self._model, self._group = model, model.group
        self._device = model.kernels.device
        self._shape = attention_shape(model.config, layout)
        self.mm_encoder = MultimodalEncoder()
        self.pooling: dict[int, Tensor] = {}  # by sequence, of embeddings that span steps
        self.pool = self._new_pool()
        self._most_sequences = min(max_requests, max_batch_tokens)
        self._replays = self._prepare_replays(model)
        self._adapted: dict[int, _Replays] = {}  # by the id of the latest model with adapters
        self._drawn = torch.empty(0, dtype=torch.int64, device=self._device)  # by the previous launch
        self._drawn_rows: dict[int, int] = {}  # by sequence

    @property
    def readers(self) -> Readers:
        return self._model.readers

    @property
    def has_weights(self) -> bool:
        return bool(self._model.layers)

    def drop_weights(self) -> None:
        """No step may be launched while the weights or the pool are gone."""
        self.take_weights(self._model.hollow())

    def take_weights(self, model: Decoder) -> None:
        self._model, self._replays, self._adapted = model, None, {}
        self.adapters.rebase(model)
        self.mm_encoder.forget()

    def drop_pool(self) -> None:
        self._replays, self._adapted = None, {}
        self.pool = torch.empty(0, dtype=self.pool.dtype, device=self._device)

    def restore_pool(self) -> None:
        self.pool = self._new_pool()

    def restore_replays(self) -> None:
        """Once it has both again."""
        self._replays = self._replays or self._prepare_replays(self._model)

    def _new_pool(self) -> Tensor:
        scratch_pages = 1 if isinstance(self.kernels, SupportsCudaGraphs) else 0
        return allocate_pool(self.layout.of_rank(self._group.rank), self.pages + scratch_pages, self._device)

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
        unseen: dict[int, str] = {}
        logits, prompt_scores, hidden = self._forward(plan, tokens, wanted, hooks, unseen)
        if not len(wanted):
            self._group.catch_up(self._device)  # as it has to for any logits. The step is over only on every rank.
        if self._group.rank:
            return lambda: StepResult([])
        self._drawn, scores, failures = self._draw(segments, draws, logits) if len(wanted) else (wanted, no_scores, {})
        self._drawn_rows = {each.sequence: end - 1 for each, end in zip(segments, draw_ends, strict=True) if each.draw}
        drawn = download(self._drawn)

        def result() -> StepResult:
            flat = drawn()
            by_segment = [flat[start:end] for start, end in pairwise([0, *draw_ends])]
            return StepResult(by_segment, scores(), prompt_scores(), hidden(), failures | unseen)

        return result

    def _prepare_replays(self, model: Decoder) -> _Replays:
        if isinstance(self.kernels, SupportsCpuGraphs) and model.recordable:
            return CpuGraphs(model, self.kernels, self._shape, self.pool)
        if not isinstance(self.kernels, SupportsCudaGraphs) or not model.capturable:
            return None
        try:
            return CudaGraphs(model, self.kernels, self._shape, self.pool, self._most_sequences)
        except RuntimeError as error:
            if self._group.size > 1:  # the others would wait for its part of the steps that it has skipped
                raise
            log.error("CUDA GRAPHS COULD NOT BE CAPTURED, so decoding takes the slower path: %s", error)
            return None

    def _tokens(self, segments: Sequence[Segment], ends: list[int]) -> Tensor:
        tokens = upload(joined(segment.tokens for segment in segments), self._device)
        pending = [
            (end - 1, each.sequence) for each, end in zip(segments, ends, strict=True) if each.tokens == [PENDING]
        ]
        if pending and not self._group.rank:
            rows = joined((row, self._drawn_rows[sequence]) for row, sequence in pending)
            targets, sources = upload(rows, self._device).view(-1, 2).unbind(1)
            tokens[targets] = self._drawn[sources]
        return self._group.first(tokens) if pending else tokens

    def _model_for(self, plan: StepPlan, may_replay: bool) -> tuple[Decoder, _Replays]:
        if not any(segment.adapter for segment in plan.segments):
            return self._model, self._replays
        self.adapters.prepare(plan.segments)
        if id(model := self.adapters.model) not in self._adapted:
            self._adapted.clear()  # so that the old graphs' memory is there for the new
            if may_replay:
                plan.extra_seconds += _CAPTURE_SECONDS
                self._adapted[id(model)] = self._prepare_replays(model)
        return model, self._adapted.get(id(model))

    def _forward(
        self, plan: StepPlan, tokens: Tensor, wanted: Tensor, hooks: LayerHooks | None, failures: dict[int, str]
    ) -> tuple[Tensor, Scores, Hidden]:
        """The logits of the wanted rows, the prompts' scores, and the hidden states that are asked for."""
        segments, (model, replays) = plan.segments, self._model_for(plan, may_replay=hooks is None)
        only_logits = not any(each.scored or each.hidden_states or each.pooling or each.mm_inputs for each in segments)
        if hooks is None and only_logits and replays and replays.covers(segments):
            return replays.replay(segments, tokens, wanted), no_scores, no_hidden
        embeddings = model.embed(tokens)
        if only_logits:
            return self._logits(self._states(model, segments, embeddings, wanted, hooks)), no_scores, no_hidden
        self.mm_encoder.overlay(embeddings, model, plan, failures)
        placed = list(zip(accumulate((len(each.tokens) for each in segments[:-1]), initial=0), segments, strict=True))
        scored = joined([start + row for row, _ in each.scored] for start, each in placed)
        pooled = joined(range(start, start + len(each.tokens)) for start, each in placed if each.pooling)
        rows = torch.cat([wanted, upload(torch.cat([scored, pooled]), self._device)])
        states = self._states(model, segments, embeddings, rows, hooks).split([len(wanted), len(scored), len(pooled)])
        scores = score_prompts(segments, states[1], model.head)
        hidden = no_hidden if self._group.rank else keep_hidden(segments, states[0], states[2], self.pooling)
        return self._logits(states[0]), scores, hidden

    def _states(
        self, model: Decoder, segments: Sequence[Segment], embeddings: Tensor, wanted: Tensor, hooks: LayerHooks | None
    ) -> Tensor:
        attention = self.kernels.attention(self._shape, make_batch(segments, self.layout.page_size))
        if model is not self._model:
            self.adapters.keep_rows(wanted)
        if hooks is None:
            return model.states(embeddings, attention, self.pool, wanted)

        def after_layer(layer: int) -> None:
            # Then every rank has written the layer, and none has read it before the first rank's hook allowed.
            self._group.catch_up(self._device)
            hooks.after_layer(layer, mark(self._device))

        return model.states(embeddings, attention, self.pool, wanted, hooks.before_layer, after_layer)

    def _logits(self, states: Tensor) -> Tensor:
        return self._model.head(states) if len(states) else states

    def _draw(
        self, segments: Sequence[Segment], draws: list[list[SamplingMetadata]], logits: Tensor
    ) -> tuple[Tensor, Scores, dict[int, str]]:
        score = prepare_draw_scores(segments, map(len, draws), logits)  # first, since sampling overwrites the logits
        steering = LogitsProcessing(segments, draws, logits, self._processors)
        tokens = steering.with_forced(sample(logits, steering.draws, self._filters))
        return tokens, score(tokens), steering.failures


def attention_shape(config: ModelConfig, layout: KVCacheSpec) -> AttentionShape:
    """Of each rank."""
    heads, kv_heads = config.heads // layout.world_size, layout.of_rank(0).kv_heads
    return AttentionShape(
        heads, kv_heads, layout.head_size, layout.page_size, frozenset(config.windows), layout.dtype == FP8_KV
    )


def allocate_pool(layout: KVCacheSpec, pages: int, device: torch.device) -> Tensor:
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
