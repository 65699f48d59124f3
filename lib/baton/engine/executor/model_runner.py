"""Carries out a step's plan: the model over the KV pool, then the sampler. On a GPU it never waits for the step."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.cuda_graphs import CudaGraphs, can_capture
from baton.engine.executor.hidden_states import Hidden, keep_hidden, no_hidden
from baton.engine.executor.kv_pool import KVPool
from baton.engine.executor.multimodal import LoadPixels, MultimodalEncoder, no_pixels
from baton.engine.lora.manager import LoRAModelManager
from baton.engine.lora.peft import Adapter
from baton.engine.plan import PENDING, LayerHooks, SamplingMetadata, Segment, StepPlan, StepResult
from baton.engine.sampling.logits_processing import LogitProcessor, LogitsProcessing, load_processors
from baton.engine.sampling.logprobs import Scores, no_scores, prepare_draw_scores, score_prompts
from baton.engine.sampling.sampler import sample
from baton.kernels.device import download, joined, mark, upload
from baton.kernels.interface import SupportsCpuGraphs, SupportsCudaGraphs
from baton.kernels.sampling import Filters
from baton.layers.weights import Readers
from baton.models.base import CausalLM
from baton.protocol.kv_cache_spec import KVCacheSpec

log = logging.getLogger(__name__)

_Graphs = CudaGraphs | CpuGraphs | None
_CAPTURE_SECONDS = 300.0


@dataclass(frozen=True)
class RunnerSources:
    """Where the first rank gets what a plan only names."""

    find_adapter: Callable[[str], Adapter] = dict[str, Adapter]().__getitem__
    on_slots_changed: Callable[[list[str], int], None] = lambda *_: None
    load_pixels: LoadPixels = no_pixels


NO_SOURCES = RunnerSources()


class ModelRunner:
    """Every rank of a worker launches the same plans. Only the first draws tokens, and has a result."""

    def __init__(
        self,
        model: CausalLM,
        layout: KVCacheSpec,
        pages: int,
        max_batch_tokens: int,
        max_requests: int,
        max_adapters: int = 4,
        spare_bytes: int = 0,
        sources: RunnerSources = NO_SOURCES,
    ) -> None:
        """`layout` is that of all the ranks' KV together. `spare_bytes` is what is left beside a full pool."""
        self.spare_bytes = spare_bytes
        self.layout = layout
        self.pages = pages
        self.max_batch_tokens = max_batch_tokens
        self.kernels = model.kernels
        self.dtype: torch.dtype = getattr(torch, layout.model_dtype or layout.dtype)
        self.adapters = LoRAModelManager(
            model, self.dtype, max_adapters, max_batch_tokens, sources.find_adapter, sources.on_slots_changed
        )
        self.mm_encoder = MultimodalEncoder(sources.load_pixels)
        self.pooling: dict[int, Tensor] = {}  # by sequence, of embeddings that span steps
        self._filters = model.kernels if isinstance(model.kernels, Filters) else None
        self._processors: Mapping[str, LogitProcessor] = load_processors()
        self._loaded: CausalLM | None = model
        self._tp, self._device = model.tp, model.kernels.device
        self._pool = KVPool(model, layout, pages)
        self._max_batch = min(max_requests, max_batch_tokens)
        self._graphs = self._make_graphs(model)
        self._lora_graphs: dict[CausalLM, _Graphs] = {}  # only those of the latest model with LoRA slots
        self._drawn = torch.empty(0, dtype=torch.int64, device=self._device)  # by the previous launch
        self._drawn_rows: dict[int, int] = {}  # by sequence

    @property
    def model(self) -> CausalLM:
        assert self._loaded, "No step may be launched while the weights are released"
        return self._loaded

    @property
    def pool(self) -> Tensor:
        return self._pool.tensor

    @property
    def readers(self) -> Readers:
        return self._loaded.readers if self._loaded else {}

    @property
    def has_weights(self) -> bool:
        return self._loaded is not None

    def drop_weights(self) -> None:
        self.take_weights(None)

    def take_weights(self, model: CausalLM | None) -> None:
        self._loaded, self._graphs, self._lora_graphs = model, None, {}
        self.adapters.clear()
        self.mm_encoder.forget()

    def drop_pool(self) -> None:
        self._graphs, self._lora_graphs = None, {}
        self._pool.free()

    def restore_pool(self) -> None:
        self._pool.allocate()

    def restore_replays(self) -> None:
        """Once it has both weights and a pool again."""
        self._graphs = self._graphs or self._make_graphs(self.model)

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
            self._tp.barrier(self._device)  # as it has to for any logits. The step is over only on every rank.
        if self._tp.rank:
            return lambda: StepResult([])
        self._drawn, scores, failures = self._draw(segments, draws, logits) if len(wanted) else (wanted, no_scores, {})
        self._drawn_rows = {each.sequence: end - 1 for each, end in zip(segments, draw_ends, strict=True) if each.draw}
        drawn = download(self._drawn)

        def result() -> StepResult:
            flat = drawn()
            by_segment = [flat[start:end] for start, end in pairwise([0, *draw_ends])]
            return StepResult(by_segment, scores(), prompt_scores(), hidden(), failures | unseen)

        return result

    def _make_graphs(self, model: CausalLM) -> _Graphs:
        if isinstance(self.kernels, SupportsCpuGraphs) and model.supports_graphs:
            return CpuGraphs(model, self.kernels, self._pool)
        if not (isinstance(self.kernels, SupportsCudaGraphs) and model.supports_graphs and can_capture(model)):
            return None
        try:
            return CudaGraphs(model, self.kernels, self._pool, self._max_batch)
        except RuntimeError as error:
            if self._tp.size > 1:  # The others would wait for its part of the steps that it has skipped.
                raise
            log.error("CUDA GRAPHS COULD NOT BE CAPTURED, so decoding takes the slower path: %s", error)
            return None

    def _tokens(self, segments: Sequence[Segment], ends: list[int]) -> Tensor:
        tokens = upload(joined(segment.tokens for segment in segments), self._device)
        pending = [
            (end - 1, each.sequence) for each, end in zip(segments, ends, strict=True) if each.tokens == [PENDING]
        ]
        if pending and not self._tp.rank:
            rows = joined((row, self._drawn_rows[sequence]) for row, sequence in pending)
            targets, sources = upload(rows, self._device).view(-1, 2).unbind(1)
            tokens[targets] = self._drawn[sources]
        return self._tp.broadcast(tokens) if pending else tokens

    def _model_for(self, plan: StepPlan, may_replay: bool) -> tuple[CausalLM, _Graphs]:
        if not any(segment.adapter for segment in plan.segments):
            return self.model, self._graphs
        if (model := self.adapters.prepare(self.model, plan.segments)) not in self._lora_graphs:
            self._lora_graphs.clear()  # so that the old graphs' memory is there for the new
            if may_replay:
                plan.extra_seconds += _CAPTURE_SECONDS
                self._lora_graphs[model] = self._make_graphs(model)
        return model, self._lora_graphs.get(model)

    def _forward(
        self, plan: StepPlan, tokens: Tensor, wanted: Tensor, hooks: LayerHooks | None, failures: dict[int, str]
    ) -> tuple[Tensor, Scores, Hidden]:
        """The logits of the wanted rows, the prompts' scores, and the hidden states that are asked for."""
        segments, (model, graphs) = plan.segments, self._model_for(plan, may_replay=hooks is None)
        only_logits = not any(each.scored or each.hidden_states or each.pooling or each.mm_inputs for each in segments)
        if hooks is None and only_logits and graphs and graphs.covers(segments):
            return graphs.replay(segments, tokens, wanted), no_scores, no_hidden
        embeddings = model.embed_tokens(tokens)
        if only_logits:
            return self._logits(self._states(model, segments, embeddings, wanted, hooks)), no_scores, no_hidden
        self.mm_encoder.merge(embeddings, model, plan, failures)
        placed = list(zip(accumulate((len(each.tokens) for each in segments[:-1]), initial=0), segments, strict=True))
        scored = joined([start + row for row, _ in each.scored] for start, each in placed)
        pooled = joined(range(start, start + len(each.tokens)) for start, each in placed if each.pooling)
        rows = torch.cat([wanted, upload(torch.cat([scored, pooled]), self._device)])
        states = self._states(model, segments, embeddings, rows, hooks).split([len(wanted), len(scored), len(pooled)])
        scores = score_prompts(segments, states[1], model.lm_head)
        hidden = no_hidden if self._tp.rank else keep_hidden(segments, states[0], states[2], self.pooling)
        return self._logits(states[0]), scores, hidden

    def _states(
        self, model: CausalLM, segments: Sequence[Segment], embeddings: Tensor, rows: Tensor, hooks: LayerHooks | None
    ) -> Tensor:
        batch = self._pool.forward_batch(segments)
        batch.output_rows, batch.lora_slots = rows, None if model is self.model else self.adapters.row_slots
        if hooks:

            def after_layer(layer: int) -> None:
                # Then every rank has written the layer, and none has read it before the first rank's hook allowed.
                self._tp.barrier(self._device)
                hooks.after_layer(layer, mark(self._device))

            batch.before_layer, batch.after_layer = hooks.before_layer, after_layer
        return model(embeddings, batch)

    def _logits(self, states: Tensor) -> Tensor:
        return self.model.lm_head(states) if len(states) else states

    def _draw(
        self, segments: Sequence[Segment], draws: list[list[SamplingMetadata]], logits: Tensor
    ) -> tuple[Tensor, Scores, dict[int, str]]:
        score = prepare_draw_scores(segments, map(len, draws), logits)  # first, since sampling overwrites the logits
        steering = LogitsProcessing(segments, draws, logits, self._processors)
        tokens = steering.with_forced(sample(logits, steering.draws, self._filters))
        return tokens, score(tokens), steering.failures
