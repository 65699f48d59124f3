"""Runs a step's plan: the model over the KV pool, then the sampler. On a GPU it never waits for the step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from baton.engine.executor.cpu_graphs import CpuGraphs
from baton.engine.executor.cuda_graphs import CudaGraphs
from baton.engine.executor.graphs import Graphs, make_graphs
from baton.engine.executor.hidden_states import HiddenStates, collect_hidden_states
from baton.engine.executor.input_batch import BatchSegment, InputBatch, take_masks
from baton.engine.executor.kv_pool import KVPool
from baton.engine.executor.multimodal import LoadPixels, MultimodalEncoder, no_pixels
from baton.engine.executor.step_inputs import SampledTokens, StepInputs, sample_bounds, step_inputs
from baton.engine.executor.stopwatch import Stopwatch
from baton.engine.lora.manager import LoRAModelManager
from baton.engine.lora.peft import LoRAWeights
from baton.engine.plan import LayerHooks, SequenceSegment, StepPlan, StepResult, StepTimes, Wait
from baton.engine.sampling.batch_sampler import BatchSampler
from baton.engine.sampling.logprobs import Logprobs, prompt_logprobs
from baton.engine.spec_decode.drafter import Drafter, Drafts
from baton.kernels.device import download, joined, mark, upload
from baton.kernels.interface import SupportsCudaGraphs
from baton.models.base import CausalLM
from baton.protocol.kv_cache_spec import KVCacheSpec

_CAPTURE_SECONDS = 300.0


@dataclass(frozen=True)
class RunnerCallbacks:
    """Where rank 0 gets the adapters and images that a plan only names."""

    find_adapter: Callable[[str], LoRAWeights] = dict[str, LoRAWeights]().__getitem__
    on_slots_changed: Callable[[list[str], int], None] = lambda *_: None
    load_pixels: LoadPixels = no_pixels


NO_CALLBACKS = RunnerCallbacks()


_Result = Callable[[], StepResult]


class _DeferredStep:
    """A step whose forward pass is launched, and whose sampling needs grammar masks that do not exist yet."""

    def __init__(self, launch_sampling: Callable[[], _Result]) -> None:
        self._launch_sampling: Callable[[], _Result] | None = launch_sampling

    def sample(self) -> None:
        if self._launch_sampling:
            self._result, self._launch_sampling = self._launch_sampling(), None  # which frees the logits

    def result(self) -> StepResult:
        self.sample()
        return self._result()


class ModelRunner:
    """Every rank of a worker launches the same plans. Only rank 0 samples, and has a result."""

    def __init__(
        self,
        model: CausalLM,
        kv_spec: KVCacheSpec,
        pages: int,
        max_batch_tokens: int,
        max_requests: int,
        max_adapters: int = 4,
        spare_bytes: int = 0,
        callbacks: RunnerCallbacks = NO_CALLBACKS,
        state_slots: int = 0,
        drafter: Drafter | None = None,
    ) -> None:
        """`kv_spec` is that of all the ranks' KV together. `spare_bytes` is what is left beside a full pool."""
        self.spare_bytes = spare_bytes
        self.kv_spec = kv_spec
        self.pages, self.state_slots = pages, state_slots
        self.max_batch_tokens = max_batch_tokens
        self.kernels = model.kernels
        self.dtype: torch.dtype = getattr(torch, kv_spec.model_dtype or kv_spec.dtype)
        self.adapters = LoRAModelManager(
            model, self.dtype, max_adapters, max_batch_tokens, callbacks.find_adapter, callbacks.on_slots_changed
        )
        self.mm_encoder = MultimodalEncoder(callbacks.load_pixels)
        self.drafter = drafter
        self._loaded: CausalLM | None = model
        self._tp, self._device = model.tp, model.kernels.device
        self._pool = KVPool(model, kv_spec, pages, state_slots, max_batch_tokens)
        self._max_batch = min(max_requests, max_batch_tokens)
        self._graphs = make_graphs(model, self._pool, self._max_batch)
        self._lora_graphs: dict[CausalLM, Graphs] = {}  # only those of the latest model with LoRA slots
        self._batch = InputBatch(kv_spec.page_size, [group.window for group in kv_spec.groups])
        self._sampler = BatchSampler(model.kernels, self._max_batch, model.vocab_size)
        self._partial_embeddings: dict[int, Tensor] = {}  # by sequence, of prompts that are pooled in several chunks
        self._last_sampled: SampledTokens | None = None
        self._deferred: _DeferredStep | None = None  # the last step, if it was one
        if drafter:
            drafter.restore_pool()

    @property
    def model(self) -> CausalLM:
        assert self._loaded, "No step may be launched while the weights are released"
        return self._loaded

    @property
    def pool(self) -> Tensor:
        return self._pool.tensor

    @property
    def memory(self) -> Tensor:
        """The bytes of the pool, and then those of any recurrent states."""
        return self._pool.memory

    @property
    def has_weights(self) -> bool:
        return self._loaded is not None

    def set_weights(self, model: CausalLM | None, draft_model: CausalLM | None = None) -> None:
        """None releases them."""
        if self.drafter:
            self.drafter.set_weights(draft_model)
        self._loaded, self._graphs, self._lora_graphs = model, None, {}
        self.adapters.clear()
        self.mm_encoder.clear_cache()
        self._forget_sequences()

    def drop_pool(self) -> None:
        self._graphs, self._lora_graphs = None, {}
        self._pool.free()
        if self.drafter:
            self.drafter.drop_pool()
        self._forget_sequences()

    def restore_pool(self) -> None:
        self._pool.allocate()

    def restore_graphs(self) -> None:
        """Makes the graphs anew, once it has both weights and a pool again."""
        self._graphs = self._graphs or make_graphs(self.model, self._pool, self._max_batch)
        if self.drafter:
            self.drafter.restore_pool()

    @torch.inference_mode()
    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        if self._deferred:
            self._deferred.sample()
            self._deferred = None
        segments = self._update(plan)
        if not segments:
            return lambda: StepResult([])
        stopwatch = Stopwatch(self._device) if plan.drafts and plan.drafts.timed else None
        segments, inputs, drafts = self._inputs(plan, segments)
        if stopwatch:
            stopwatch.lap()
        if inputs.rejected is not None and not self._pool.rewinds_on_device:
            segments = list(map(self._batch.corrected, segments, inputs.rejected.tolist()))
            inputs.rejected = None
        bad_images: dict[int, str] = {}
        logits, prompts, hidden = self._forward(plan, segments, inputs, hooks, bad_images)
        if not inputs.bounds[-1]:
            self._tp.barrier(self._device)  # Otherwise gathering the logits shows that every rank has finished.
        if self._tp.rank:
            return lambda: StepResult([])
        outputs = logits, prompts, hidden, bad_images
        launch_sampling = partial(self._sample, plan, segments, inputs, *outputs, drafts, stopwatch)
        if not plan.masks_pending:
            return launch_sampling()
        self._deferred = _DeferredStep(launch_sampling)
        return self._deferred.result

    @torch.inference_mode()
    def _sample(
        self,
        plan: StepPlan,
        segments: list[BatchSegment],
        inputs: StepInputs,
        logits: Tensor,
        prompts: Logprobs,
        hidden: HiddenStates,
        bad_images: dict[int, str],
        drafts: Drafts | None,
        stopwatch: Stopwatch | None,
    ) -> _Result:
        bounds = inputs.bounds
        if plan.masks_pending and take_masks(plan, segments):
            kept = joined(range(*rows) for each, rows in zip(segments, pairwise(bounds), strict=True) if each.samples)
            logits, bounds = logits.index_select(0, upload(kept, self._device)), sample_bounds(segments)
        tokens, logprobs, failures = (
            self._sampler.sample(segments, inputs.tokens, logits, inputs.rejected)
            if bounds[-1]
            else (inputs.logit_rows[:0], dict, {})
        )
        if stopwatch:
            stopwatch.lap()
        self._last_sampled = SampledTokens(segments, bounds, tokens, inputs.tokens)
        sampled = download(torch.cat([tokens, *drafts.tokens]) if drafts else tokens)

        def result() -> StepResult:
            flat = sampled()
            by_segment = [flat[start:end] for start, end in pairwise(bounds)]
            outcome = StepResult(by_segment, logprobs(), prompts(), hidden(), failures | bad_images)
            if drafts:
                proposed = drafts.by_segment(flat[bounds[-1] :])
                outcome.drafts = {segments[at].sequence: own for at, own in proposed.items()}
            if stopwatch:
                outcome.times = StepTimes(stopwatch.seconds(0), drafts.passes if drafts else 0, stopwatch.seconds(1))
            return outcome

        return result

    def _inputs(
        self, plan: StepPlan, segments: list[BatchSegment]
    ) -> tuple[list[BatchSegment], StepInputs, Drafts | None]:
        """The step's tokens, with the proposer's draft tokens among them. Segments are cut to those that it gave."""
        last = self._last_sampled
        inputs = step_inputs(segments, last, self._tp, self._device)
        if not plan.drafts or not plan.drafts.requests:
            return segments, inputs, None
        assert self.drafter
        drafts = self.drafter.propose(plan.drafts.requests, segments, inputs, last, self._sampler)
        if self._sampler.on_host and drafts.tokens:
            for at, own in drafts.by_segment(torch.cat(drafts.tokens).tolist()).items():
                segments[at] = self._batch.with_drafts(segments[at], own)
            if sample_bounds(segments) != inputs.bounds:
                inputs = step_inputs(segments, last, self._tp, self._device)
        return segments, inputs, drafts

    def _update(self, plan: StepPlan) -> list[BatchSegment]:
        for number in plan.finished:
            self._partial_embeddings.pop(number, None)
        if not self._tp.rank:
            self._sampler.update(plan)
        return self._batch.update(plan)

    def _forget_sequences(self) -> None:
        """Memory is released only by an idle engine, whose last sequences no plan has listed as finished yet."""
        self._batch.clear()
        self._sampler.clear()
        self._partial_embeddings.clear()
        self._last_sampled = self._deferred = None

    def _model_for(self, plan: StepPlan, segments: Sequence[BatchSegment], may_replay: bool) -> tuple[CausalLM, Graphs]:
        if not [each for each in segments if each.params.adapter]:
            return self.model, self._graphs
        if (model := self.adapters.prepare(self.model, segments)) not in self._lora_graphs:
            self._lora_graphs.clear()  # first, so that the new graphs can reuse the memory
            if may_replay:
                plan.extra_seconds += _CAPTURE_SECONDS
                self._lora_graphs[model] = make_graphs(model, self._pool, self._max_batch)
        return model, self._lora_graphs.get(model)

    def _forward(
        self,
        plan: StepPlan,
        segments: Sequence[BatchSegment],
        inputs: StepInputs,
        hooks: LayerHooks | None,
        failures: dict[int, str],
    ) -> tuple[Tensor, Logprobs, HiddenStates]:
        """Returns the logits to sample from, and the prompt logprobs and hidden states that are asked for."""
        # A CUDA graph's hooks are all called around it, which serves unless one of them must block.
        may_replay = hooks is None or (isinstance(self.kernels, SupportsCudaGraphs) and not plan.awaits_kv)
        model, graphs = self._model_for(plan, segments, may_replay)
        only_logits = not [
            each
            for each in segments
            if each.prompt_logprobs
            or each.mm_inputs
            or each.params.pooling
            or (each.params.hidden_states and each.samples)
        ]
        observe = None
        if self.drafter and plan.drafts and plan.drafts.observed:
            observe = partial(self.drafter.observe, plan.drafts.observed, segments, inputs)
        if may_replay and only_logits and graphs and graphs.covers(segments):
            logits, states = self._replay(graphs, segments, inputs, hooks)
            if observe:
                observe(states)
            return logits, dict, dict
        embeddings, logit_rows = model.embed_tokens(inputs.tokens), inputs.logit_rows
        hidden_states = partial(self._hidden_states, model, segments, embeddings, inputs.rejected, hooks, observe)
        if only_logits:
            return self._logits(hidden_states(logit_rows)), dict, dict
        self.mm_encoder.merge(embeddings, model, plan, failures)
        placed = list(zip(accumulate((len(each.tokens) for each in segments[:-1]), initial=0), segments, strict=True))
        prompt_rows = joined([start + row for row, _ in each.prompt_logprobs] for start, each in placed)
        pooled_rows = joined(range(start, start + len(each.tokens)) for start, each in placed if each.params.pooling)
        rows = torch.cat([logit_rows, upload(torch.cat([prompt_rows, pooled_rows]), self._device)])
        states = hidden_states(rows)
        sampled, prompts, pooled = states.split([len(logit_rows), len(prompt_rows), len(pooled_rows)])
        logprobs = prompt_logprobs(segments, prompts, model.lm_head)
        hidden = dict if self._tp.rank else collect_hidden_states(segments, sampled, pooled, self._partial_embeddings)
        return self._logits(sampled), logprobs, hidden

    def _replay(
        self,
        graphs: CudaGraphs | CpuGraphs,
        segments: Sequence[BatchSegment],
        inputs: StepInputs,
        hooks: LayerHooks | None,
    ) -> tuple[Tensor, Tensor]:
        spec = self.kv_spec
        if hooks:
            for layer in range(spec.layers):
                hooks.before_layer(layer)
        if isinstance(graphs, CudaGraphs):
            outputs = graphs.replay(segments, inputs.tokens, inputs.logit_rows, inputs.rejected)
        else:
            outputs = graphs.replay(segments, inputs.tokens)
        if hooks:
            written = self._written()
            for layer in range(spec.layers):
                hooks.after_layer(layer, written)
            for layer in range(spec.state.layers if spec.state else 0):
                hooks.after_state(layer, written)
        return outputs

    def _hidden_states(
        self,
        model: CausalLM,
        segments: Sequence[SequenceSegment],
        embeddings: Tensor,
        rejected: Tensor | None,
        hooks: LayerHooks | None,
        observe: Callable[[Tensor], None] | None,
        rows: Tensor,
    ) -> Tensor:
        batch = self._pool.forward_batch(segments, rejected)
        batch.output_rows, batch.lora_slots = rows, None if model is self.model else self.adapters.row_slots
        if hooks:
            batch.before_layer, batch.after_layer = hooks.before_layer, partial(self._when_written, hooks.after_layer)
        if not batch.recurrent and not observe:
            return model(embeddings, batch)
        # A recurrent layer may follow the last attention layer, and needs every row. So does the proposer.
        batch.output_rows, batch.after_state = None, partial(self._when_written, hooks.after_state) if hooks else None
        states = model(embeddings, batch)
        if observe:
            observe(states)
        return states.index_select(0, rows)

    def _when_written(self, hook: Callable[[int, Wait], None], layer: int) -> None:
        hook(layer, self._written())

    def _written(self) -> Wait:
        # After this every rank has written its layers so far, and none reads them before rank 0's hook allows that.
        self._tp.barrier(self._device)
        return mark(self._device)

    def _logits(self, states: Tensor) -> Tensor:
        return self.model.lm_head(states) if len(states) else states
