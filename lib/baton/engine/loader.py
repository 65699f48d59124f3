"""From a worker's settings to a loaded model and its pool. What can be refused is refused before the weights load."""

import logging
import socket
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from baton.config.settings import MAX_TENSOR_PARALLEL, WorkerSettings
from baton.engine.executor import multimodal
from baton.engine.executor.model_runner import NO_CALLBACKS, ModelRunner, RunnerCallbacks
from baton.engine.kv_cache import sizing
from baton.engine.kv_cache.tiers.sizes import check_tiers
from baton.engine.machine import hold_own_cores, shared_weights, use_idle_cores
from baton.engine.sampling.penalties import penalty_bytes
from baton.engine.spec_decode.loader import draft_loader
from baton.kernels.interface import Kernels
from baton.kernels.selector import choose_kernels, torch_kernels
from baton.kernels.torch_backend import TorchKernels, plain_attention_bytes
from baton.layers import all_reduce
from baton.layers.parallel import SINGLE_RANK, TensorParallelGroup
from baton.models.base import CausalLM
from baton.models.registry import build_model
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.protocol.model_card import ModelCard
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import open_for_worker, served_name
from baton.utils.cgroups import cpu_limit, memory_limit
from baton.utils.errors import BatonError
from baton.utils.weight_folder import weight_sharers

log = logging.getLogger(__name__)


StartRanks = Callable[[Checkpoint], socket.socket]
"""Starts the other ranks, and returns the listener at which they will connect to this one."""


class _Backend(NamedTuple):
    """What the memory budget needs to know of the kernels."""

    device: torch.device
    plain_dtype: torch.dtype | None  # set for plain torch, which keeps its weights in the dtype that it computes in

    @classmethod
    def of(cls, kernels: Kernels) -> "_Backend":
        return cls(kernels.device, kernels.activation_dtype if isinstance(kernels, TorchKernels) else None)


def open_model(settings: WorkerSettings, before_download: Callable[[Checkpoint], object] | None = None) -> Checkpoint:
    return open_for_worker(settings, before_download=before_download)


class ModelLoader:
    """One rank's part of the model. The constructor makes the checks that need no device and no weight."""

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, rank: int = 0, download: bool = True) -> None:
        """Without `download`, a draft model's weights are not fetched, and the loader serves only for checks."""
        self._settings, self._checkpoint = settings, checkpoint
        self._tp = TensorParallelGroup(rank, settings.tensor_parallel)
        try:
            model = self.unloaded = _build(settings, checkpoint, self._tp)
            self.weights = model.find_weights(checkpoint)
        except BatonError as error:
            if self._tp.size == 1:
                raise
            raise _with_working_sizes(error, settings, checkpoint) from None
        self.context_tokens = context_tokens(settings, model.context_tokens, model.context_advice)
        dtype = self.weights.dtype if settings.dtype == "auto" else settings.dtype
        self._dtype: torch.dtype = getattr(torch, dtype)
        scales: tuple[KVScales, ...] = ()
        if settings.kv_dtype == "fp8":
            readable = checkpoint.missing_bytes is None
            scales = model.kv_scales(checkpoint) if readable else (UNSCALED,) * len(model.attention_layers())
        self.kv_spec = model.kv_cache_spec(settings.page_size, dtype, scales)
        check_tiers(settings, self.kv_spec)
        self._description = self._describe(model, checkpoint)
        self._on_gpu = torch.cuda.is_available() and settings.kernels != "native"
        self._threads = max(1, (settings.threads or int(cpu_limit())) // self._tp.size)
        self.drafts = draft_loader(settings, dtype, model, checkpoint, self._on_gpu, download)

    def require_gpus(self) -> None:
        if self._on_gpu and (gpus := torch.cuda.device_count()) < self._tp.size:
            raise BatonError(f"tensorParallel is {self._tp.size}, and this worker has {gpus} of the GPUs that it needs")

    def expected_budget(self, gpu_bytes: int | None = None) -> tuple[sizing.MemoryBudget, int]:
        """The budget that `load` will find, and the tokens of a step. With `gpu_bytes`, on a GPU of that size."""
        backend = _Backend(torch.device("cuda" if gpu_bytes or self._on_gpu else "cpu"), None)
        if self._settings.kernels == "torch" and not gpu_bytes:
            backend = _Backend.of(torch_kernels(self._dtype, self._on_gpu))
        batch_tokens = self._batch_tokens(backend.device)
        return self._budget(self.unloaded, backend, batch_tokens, False, gpu_bytes), batch_tokens

    def card(self, model: CausalLM, fingerprint: str, context_tokens: int) -> ModelCard:
        settings, checkpoint = self._settings, self._checkpoint
        return ModelCard(
            name=settings.model_name or served_name(settings.model),
            fingerprint=fingerprint,
            files_digest=checkpoint.files_digest(),
            commit=checkpoint.commit,
            context_tokens=context_tokens,
            vocab_size=model.vocab_size,
            end_tokens=checkpoint.end_tokens or model.end_tokens,
            files=checkpoint.files,
            chat_template=settings.chat_template,
            parser=settings.parser,
            tasks=("generate", "embed") if model.has_head(checkpoint) else ("embed",),
        )

    def start(
        self, start_ranks: StartRanks | None = None, callbacks: RunnerCallbacks = NO_CALLBACKS
    ) -> tuple[ModelCard, ModelRunner]:
        """Starts the other ranks, and loads the model as the worker's first rank."""
        self.require_gpus()
        hold_own_cores()
        checkpoint = self._checkpoint
        fingerprint = checkpoint.fingerprint()
        runner = self.load(start_ranks(checkpoint) if start_ranks and self._tp.size > 1 else None, callbacks)
        if checkpoint.fingerprint() != fingerprint:
            raise BatonError(f"{checkpoint.folder} was written to while its weights were being read")
        hold_own_cores()  # The load may have taken longer than they were held for.
        kv_spec = runner.kv_spec
        context = sizing.context_limit(kv_spec, runner.pages, self.context_tokens, runner.max_batch_tokens)
        card = self.card(runner.model, fingerprint, context)
        log.info(
            "Loaded %s: implementation %s, kernels %s, threads %d%s, dtype %s, KV pool %d tokens (%s%s), "
            "context %d tokens",
            card.name,
            kv_spec.implementation,
            runner.kernels.name,
            torch.get_num_threads(),
            f" in each of {kv_spec.world_size} ranks" if kv_spec.world_size > 1 else "",
            kv_spec.model_dtype or kv_spec.dtype,
            kv_spec.pool_tokens(runner.pages),
            sizing.mebibytes(runner.pages * kv_spec.of_rank(0).page_bytes * kv_spec.world_size),
            " in FP8" if kv_spec.model_dtype else "",
            card.context_tokens,
        )
        if self.drafts and runner.drafter:
            limits = runner.drafter.limits
            log.info(
                "Drafts up to %d tokens with %s, for up to %d streams",
                limits.draft_tokens,
                self.drafts.name,
                limits.slots,
            )
        if kv_spec.state:
            size = sizing.mebibytes(runner.state_slots * kv_spec.state.slot_bytes)
            log.info("Recurrent states: %d slots (%s). A running request takes one", runner.state_slots, size)
        return card, runner

    def load(self, rendezvous: socket.socket | int | None, callbacks: RunnerCallbacks = NO_CALLBACKS) -> ModelRunner:
        """Called once. The runner then holds the only reference to the model, so that it can free the weights."""
        settings, kv_spec, tp, model = self._settings, self.kv_spec, self._tp, self.unloaded
        del self.unloaded
        torch.set_num_threads(self._threads)
        if self._on_gpu and tp.rank:
            torch.cuda.set_device(tp.rank)
        shape = model.attention_shape(kv_spec)
        kernels = choose_kernels(settings.kernels, settings.cpu_level, self._dtype, shape)
        use_idle_cores(kernels, tp.size)
        backend, batch_tokens = _Backend.of(kernels), self._batch_tokens(kernels.device)
        self.pool_pages(self._budget(model, backend, batch_tokens, loaded=False), batch_tokens)
        if rendezvous is not None:
            tp.connect(kernels.device, rendezvous)
            _require_same_kernels(kernels, tp)
            if self._on_gpu and settings.all_reduce == "auto" and kernels.activation_dtype == all_reduce.DTYPE:
                tp.enable_fast_all_reduce(kernels.device)
        with shared_weights(kernels):
            model.load_weights(self._checkpoint, kernels, self._dtype, self.context_tokens)
        budget = self._budget(model, backend, batch_tokens, loaded=True)
        pages = tp.min(self.pool_pages(budget, batch_tokens), kernels.device)
        own = kv_spec.of_rank(0)
        slots = tp.min(self.state_slots(budget), kernels.device) if own.state else 0
        spare = budget.rest - pages * own.page_bytes - (slots * own.state.slot_bytes if own.state else 0)
        limits = batch_tokens, settings.max_requests, settings.max_adapters
        drafter = self.drafts.drafter(model, self._checkpoint) if self.drafts else None
        return ModelRunner(model, kv_spec, pages, *limits, spare, callbacks, slots, drafter)

    def load_model(self, checkpoint: Checkpoint, kernels: Kernels) -> CausalLM:
        model = _build(self._settings, checkpoint, self._tp)
        with shared_weights(kernels):
            return model.load_weights(checkpoint, kernels, self._dtype, self.context_tokens)

    def load_draft_model(self, target: CausalLM, checkpoint: Checkpoint) -> CausalLM | None:
        return self.drafts.load(target, checkpoint) if self.drafts else None

    def check_successor(self, checkpoint: Checkpoint) -> None:
        """Raise unless its weights can take the place of those that were loaded first."""
        successor = _build(self._settings, checkpoint, self._tp)
        successor.find_weights(checkpoint)  # first, since it settles the layout of the experts
        require_alike(self._description, self._describe(successor, checkpoint), checkpoint)

    def _describe(self, model: CausalLM, checkpoint: Checkpoint) -> dict[str, object]:
        parts = {"the vision tower": bool(model.vision_tower), "the head": model.has_head(checkpoint)}
        if (scales := self.kv_spec.scales) and checkpoint.missing_bytes is None:
            scales = model.kv_scales(checkpoint)
        return model.describe() | parts | {"KV scales": scales}

    def _batch_tokens(self, device: torch.device) -> int:
        """By default, enough to keep the arithmetic busy. More would only make streams wait longer behind a prompt."""
        default = 8192 if device.type == "cuda" else min(max(128 * self._threads, 256), 2048)
        return self._settings.max_batch_tokens or default

    def _budget(
        self, model: CausalLM, backend: _Backend, batch_tokens: int, loaded: bool, gpu_bytes: int | None = None
    ) -> sizing.MemoryBudget:
        settings, device = self._settings, backend.device
        # The largest step holds, in float32, one layer's activations and the logits with three working copies.
        logit_rows = min(max(settings.max_requests, sizing.PROMPT_LOGPROB_ROWS), batch_tokens)
        step = 4 * (batch_tokens * model.peak_activations_per_token() + 4 * logit_rows * model.vocab_size)
        step += penalty_bytes(device, min(settings.max_requests, batch_tokens), model.vocab_size, self.context_tokens)
        weights = model.weight_bytes(self.weights, backend.plain_dtype or self._dtype, self.context_tokens)
        step += self.drafts.memory_bytes(device, backend.plain_dtype) if self.drafts else 0
        if model.vision_tower:
            step += 2 * multimodal.CACHE_BYTES  # and as much again for a tile's activations
        if device.type == "cpu":
            kv_spec, longest = self.kv_spec.of_rank(0), self.context_tokens
            if settings.kv_cache_tokens:
                longest = sizing.context_limit(
                    kv_spec, kv_spec.pool_pages(settings.kv_cache_tokens), longest, batch_tokens
                )
            step += sizing.request_bytes(kv_spec, longest, batch_tokens, settings.max_requests)
            step += plain_attention_bytes(kv_spec, longest) if backend.plain_dtype else 0
        if gpu_bytes:
            return sizing.cuda_budget(gpu_bytes, weights, step)
        budget = measure_budget(settings, device, weights, step, loaded)
        shared = device.type == "cpu" and not backend.plain_dtype and weight_sharers() > 1
        return sizing.with_shared_weights(budget, weight_sharers()) if shared else budget

    def state_slots(self, budget: sizing.MemoryBudget) -> int:
        settings = self._settings
        return sizing.state_slots(budget, self.kv_spec.of_rank(0), settings.kv_cache_tokens, settings.max_requests)

    def pool_pages(self, budget: sizing.MemoryBudget, batch_tokens: int) -> int:
        settings, kv_spec = self._settings, self.kv_spec.of_rank(0)
        return sizing.pool_pages(
            budget, kv_spec, settings.kv_cache_tokens, self.context_tokens, batch_tokens, settings.max_requests
        )


def _build(settings: WorkerSettings, checkpoint: Checkpoint, tp: TensorParallelGroup) -> CausalLM:
    return build_model(checkpoint.config, tp, settings.implementation)


def can_shard(settings: WorkerSettings, checkpoint: Checkpoint, ranks: int) -> bool:
    """Whether the model and its checkpoint allow this tensorParallel."""
    try:
        _build(settings, checkpoint, TensorParallelGroup(0, ranks)).find_weights(checkpoint)
    except BatonError:
        return False
    return True


def _with_working_sizes(error: BatonError, settings: WorkerSettings, checkpoint: Checkpoint) -> BatonError:
    """If one rank cannot load the model either, that error is raised. Otherwise the size is at fault."""
    _build(settings, checkpoint, SINGLE_RANK).find_weights(checkpoint)
    sizes = [1, *(size for size in range(2, MAX_TENSOR_PARALLEL + 1) if can_shard(settings, checkpoint, size))]
    return BatonError(f"{str(error).rstrip('.')}. Set tensorParallel to one of: {', '.join(map(str, sizes))}.")


def require_alike(ours: dict[str, object], theirs: dict[str, object], checkpoint: Checkpoint) -> None:
    for name in ours | theirs:
        if (there := theirs.get(name, "absent")) != (here := ours.get(name, "absent")):
            raise BatonError(
                f"{checkpoint.folder} is another model: {name} is {there!s:.200} there, and {here!s:.200} here"
            )


def _require_same_kernels(kernels: Kernels, tp: TensorParallelGroup) -> None:
    """A rank that had fallen back to other kernels would send other shapes and dtypes than the rest."""
    code = zlib.crc32(kernels.name.encode())
    if tp.min(code, kernels.device) != code:
        raise BatonError(f"Only some ranks can run the {kernels.name} kernels")


def context_tokens(settings: WorkerSettings, limit: int, advice: str = "") -> int:
    if (tokens := settings.max_context_tokens or limit) > limit:
        problem = f"max_context_tokens (maxContextTokens) is {tokens}, but the model's limit is {limit}"
        raise BatonError(f"{problem}. {advice}" if advice else problem)
    return tokens


def measure_budget(
    settings: WorkerSettings, device: torch.device, weights: int, step: int, loaded: bool = False
) -> sizing.MemoryBudget:
    if device.type == "cpu":
        ranks = settings.tensor_parallel
        overhead, host = step + settings.kv_host_size // ranks, psutil.virtual_memory().total
        budget = sizing.cpu_budget(settings.memory_bytes, memory_limit(), host, weights, overhead)
        share = min(budget.share, 1 - sizing.ADAPTER_SHARE * bool(settings.adapters_file))
        origin = "each rank's share of " * (ranks > 1) + budget.origin
        return replace(budget, total=budget.total // ranks, origin=origin, share=share)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return sizing.cuda_budget(free + weights if loaded else free, weights, step)
