"""Checks, sizes and loads the model that a worker's proposer runs."""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import torch

from baton.config.settings import WorkerSettings
from baton.engine.machine import shared_weights
from baton.engine.sampling.batch_sampler import samples_on_host
from baton.engine.spec_decode.draft_contexts import HIDDEN_STATE_ROWS, MIN_CONTEXT_TOKENS, ProposerLimits
from baton.engine.spec_decode.drafter import Drafter, slot_pages
from baton.engine.spec_decode.mtp import MTPProposer
from baton.engine.spec_decode.proposer import DraftModelProposer, Proposer
from baton.engine.spec_decode.vocabulary import require_same_vocabulary
from baton.kernels.interface import Kernels
from baton.kernels.selector import choose_kernels
from baton.layers.parallel import SINGLE_RANK
from baton.layers.weights import CheckpointWeights
from baton.models.base import CausalLM
from baton.models.mtp import MTPHead
from baton.models.registry import build_model
from baton.protocol.kv_cache_spec import DType, KVCacheSpec
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import inspect_draft, open_draft
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

_CONTEXT_TOKENS = 2048  # of a slot
_MAX_SLOTS = 32
_CPU_KV_BYTES, _GPU_KV_BYTES = 512 << 20, 2 << 30  # for all slots, unless one alone takes more


class DraftLoader(ABC):
    """A subclass calls `declare` on each rank that runs its proposer. It keeps no model, so weights can be released."""

    kind: ClassVar[type[Proposer]]
    name = ""  # for logs and reports
    commit: str | None = None
    download_bytes = 0

    def __init__(self, settings: WorkerSettings, dtype: DType) -> None:
        self._settings, self._dtype_name, self._dtype = settings, dtype, getattr(torch, dtype)
        self._kv_spec: KVCacheSpec | None = None
        self._context_tokens = _CONTEXT_TOKENS
        self._weight_bytes: dict[torch.dtype, int] = {}
        self._token_bytes = self._vocab_size = self._state_bytes = 0

    def declare(self, model: CausalLM, weights: CheckpointWeights, hidden_size: int = 0) -> None:
        """`model` is not loaded. `hidden_size` is that of the target's hidden states, if the proposer uses them."""
        self._kv_spec = model.kv_cache_spec(self._settings.page_size, self._dtype_name)
        context = self._context_tokens = min(_CONTEXT_TOKENS, model.context_tokens)
        if context < MIN_CONTEXT_TOKENS:
            raise BatonError(f"its context is {context} tokens, and must be at least {MIN_CONTEXT_TOKENS}")
        self._weight_bytes = {each: model.weight_bytes(weights, each, context) for each in (self._dtype, torch.float32)}
        self._token_bytes, self._vocab_size = 4 * model.peak_activations_per_token(), model.vocab_size
        self._state_bytes = 4 * hidden_size * HIDDEN_STATE_ROWS

    @abstractmethod
    def load(self, target: CausalLM, checkpoint: Checkpoint) -> CausalLM | None:
        """The model that drafts for `target`, which is loaded from `checkpoint`. None if this rank has none."""

    def memory_bytes(self, device: torch.device, plain_dtype: torch.dtype | None = None) -> int:
        """Of its weights, its slots and its largest pass, on this rank. Plain torch keeps weights in `plain_dtype`."""
        if not self._kv_spec:
            return 0
        limits = self._limits(device)
        working = limits.max_pass_tokens * self._token_bytes + 16 * limits.slots * self._vocab_size
        return self._weight_bytes[plain_dtype or self._dtype] + limits.slots * self._slot_bytes() + working

    def drafter(self, target: CausalLM, checkpoint: Checkpoint) -> Drafter:
        limits = self._limits(target.kernels.device)._replace(stops_early=samples_on_host(target.kernels))
        drafter = Drafter(limits, self.kind, self._kv_spec, target)
        drafter.set_weights(self.load(target, checkpoint))
        return drafter

    def _limits(self, device: torch.device) -> ProposerLimits:
        settings, memory = self._settings, _CPU_KV_BYTES if device.type == "cpu" else _GPU_KV_BYTES
        slots = min(max(1, memory // max(1, self._slot_bytes())), _MAX_SLOTS, settings.max_requests)
        return ProposerLimits(settings.max_draft_tokens, slots, self._context_tokens, self.kind.uses_hidden_states)

    def _slot_bytes(self) -> int:
        spec = self._kv_spec
        return slot_pages(spec, self._context_tokens) * spec.of_rank(0).page_bytes + self._state_bytes if spec else 0


class DraftModelLoader(DraftLoader):
    """Only the first rank runs a draft model. It is too small to gain from shards, and its heads rarely divide."""

    kind = DraftModelProposer

    def __init__(
        self, settings: WorkerSettings, dtype: DType, target: Checkpoint, rank: int, on_gpu: bool, download: bool
    ) -> None:
        super().__init__(settings, dtype)
        self.name = str(settings.draft_model)
        self._checkpoint: Checkpoint | None = None
        self._kernels: Kernels | None = None
        # On a CPU a pass takes as long as reading its weights does, and 8 bits hardly change what it proposes.
        self._quantizes = not on_gpu and settings.kernels != "torch" and dtype != "float32"
        if rank:
            return
        try:
            found = open_draft(settings, lambda it: self._check(it, target)) if download else inspect_draft(settings)
            self._checkpoint = self._check(found, target)
        except BatonError as error:
            raise BatonError(f"The draft model {self.name} cannot be used: {error}") from None
        self.commit, self.download_bytes = found.commit, found.missing_bytes or 0

    def load(self, target: CausalLM, checkpoint: Checkpoint) -> CausalLM | None:
        if not self._checkpoint or not self._kv_spec:
            return None
        settings, model = self._settings, _build(self._checkpoint)
        shape = model.attention_shape(self._kv_spec)
        self._kernels = self._kernels or choose_kernels(settings.kernels, settings.cpu_level, self._dtype, shape)
        with shared_weights(self._kernels):
            return model.load_weights(self._checkpoint, self._kernels, self._dtype, self._context_tokens)

    def _check(self, checkpoint: Checkpoint, target: Checkpoint) -> Checkpoint:
        """Returns the checkpoint as it is to be loaded."""
        model = _build(checkpoint)
        if model.recurrent_layers():
            raise BatonError("it has recurrent layers, whose state cannot go back after a rejected draft token")
        if not model.has_head(checkpoint):
            raise BatonError("it has no LM head")
        require_same_vocabulary(checkpoint.files, target.files)
        weights = model.find_weights(checkpoint)
        if self._quantizes:
            with suppress(BatonError):  # It may be quantized already, or have shapes that cannot be.
                quantized = replace(checkpoint, quantization="int8")
                weights, checkpoint = model.find_weights(quantized), quantized
        self.declare(model, weights)
        return checkpoint


class MTPHeadLoader(DraftLoader):
    """The head is sharded like a layer of the model, so every rank runs it. It changes with the model's weights."""

    kind = MTPProposer
    name = "the checkpoint's MTP head"

    def __init__(self, settings: WorkerSettings, dtype: DType, head: MTPHead, weights: CheckpointWeights) -> None:
        super().__init__(settings, dtype)
        self.declare(head, weights, head.hidden_size)

    def load(self, target: CausalLM, checkpoint: Checkpoint) -> CausalLM | None:
        """Updated weights may lack the head, since many trainers drop it. That must not stop the update."""
        if not (found := _find_mtp_head(target, checkpoint, expected=True)):
            return None
        with shared_weights(target.kernels):
            return found[0].load_weights(checkpoint, target.kernels, self._dtype, self._context_tokens)


def draft_loader(
    settings: WorkerSettings, dtype: DType, target: CausalLM, checkpoint: Checkpoint, on_gpu: bool, download: bool
) -> DraftLoader | None:
    """None if the worker has no proposer. Without `download`, it may serve only for checks and sizes."""
    if not settings.max_draft_tokens:
        return None
    if settings.draft_model:
        return DraftModelLoader(settings, dtype, checkpoint, target.tp.rank, on_gpu, download)
    found = _find_mtp_head(target, checkpoint)
    return MTPHeadLoader(settings, dtype, *found) if found else None


def _find_mtp_head(
    target: CausalLM, checkpoint: Checkpoint, expected: bool = False
) -> tuple[MTPHead, CheckpointWeights] | None:
    """A head only adds speed, so one that cannot be used is a warning. Every rank decides alike."""
    try:
        if head := target.mtp_head(checkpoint):
            return head, head.find_weights(checkpoint)
        cause = f"{checkpoint.folder} has none" if expected else ""
    except BatonError as error:
        cause = str(error)
    if cause and not target.tp.rank:
        log.warning("Draft tokens come only from prompt lookup, since the MTP head cannot be used: %s", cause)
    return None


def _build(checkpoint: Checkpoint) -> CausalLM:
    model = build_model(checkpoint.config, SINGLE_RANK, "native")
    model.vision_tower = None  # It reads only text.
    return model
