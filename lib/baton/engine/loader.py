"""From a worker's settings to a loaded model and its pool. What can be refused is refused before the weights load."""

import logging
import socket
import zlib
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch
from msgspec import structs

from baton.config.hf_config import parse_vision
from baton.config.settings import WorkerSettings
from baton.engine.executor import multimodal
from baton.engine.executor.model_runner import ModelRunner, attention_shape
from baton.engine.kv_cache import sizing
from baton.kernels.interface import Kernels
from baton.kernels.selector import choose_kernels
from baton.kernels.torch_backend import TorchKernels
from baton.layers.parallel import TensorParallelGroup
from baton.layers.sharding import check_split
from baton.layers.tensors import EMBEDDING, checkpoint_dtype, find_tensors, has_head, weight_bytes
from baton.layers.weights import kv_scales
from baton.models.config import parse_config
from baton.models.llama import Decoder, load_decoder
from baton.models.vision_tower import find_tower
from baton.protocol.kv_cache_spec import FP8_KV, KVCacheSpec
from baton.protocol.model_card import ModelCard
from baton.store.weights.checkpoint import Checkpoint
from baton.store.weights.source import open_checkpoint, own_urls_of, served_name
from baton.utils.cgroups import cpu_limit, memory_limit
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)


StartRanks = Callable[[Checkpoint], socket.socket]
"""Starts the other ranks, and returns the listener at which they will meet this one."""


def open_model(settings: WorkerSettings) -> Checkpoint:
    return open_checkpoint(
        settings.model, settings.model_revision, settings.config_overrides, own_urls=own_urls_of(settings)
    )


def start(
    settings: WorkerSettings, loader: "ModelLoader | None" = None, start_ranks: StartRanks | None = None
) -> tuple[ModelCard, ModelRunner]:
    """As a worker's first rank."""
    loader = loader or ModelLoader(settings, open_model(settings), TensorParallelGroup(0, settings.tensor_parallel))
    checkpoint = loader.checkpoint
    fingerprint = checkpoint.fingerprint()
    runner = loader.load(start_ranks(checkpoint) if start_ranks and settings.tensor_parallel > 1 else None)
    if checkpoint.fingerprint() != fingerprint:
        raise BatonError(f"{checkpoint.folder} was written to while its weights were being read")
    layout, config = runner.layout, runner.config
    card = ModelCard(
        name=settings.model_name or served_name(settings.model),
        fingerprint=fingerprint,
        files_digest=checkpoint.files_digest(),
        commit=checkpoint.commit,
        context_tokens=min(loader.context_tokens, runner.pages * layout.page_size),
        vocab_size=config.vocab_size,
        end_tokens=checkpoint.end_tokens or list(config.end_tokens),
        files=checkpoint.files,
        chat_template=settings.chat_template,
        parser=settings.parser,
        tasks=("generate", "embed") if has_head(checkpoint, config) else ("embed",),
    )
    log.info(
        "Loaded %s: kernels %s, threads %d%s, dtype %s, KV pool %d tokens (%s%s), context %d tokens",
        card.name,
        runner.kernels.name,
        torch.get_num_threads(),
        f" in each of {layout.world_size} ranks" if layout.world_size > 1 else "",
        layout.model_dtype or layout.dtype,
        runner.pages * layout.page_size,
        sizing.mebibytes(runner.pages * layout.of_rank(0).page_bytes * layout.world_size),
        " in FP8" if layout.model_dtype else "",
        card.context_tokens,
    )
    return card, runner


class ModelLoader:
    """One rank's part of the model. The constructor makes the checks that need no device."""

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint, group: TensorParallelGroup) -> None:
        self._settings, self.checkpoint, self._group = settings, checkpoint, group
        config = self._config = parse_config(checkpoint.config)
        self._tensors = find_tensors(checkpoint, config)
        self._tower = find_tower(checkpoint, config)
        check_split(config, self._tensors, group.size)
        self.context_tokens = context_tokens(settings, config.context_tokens)
        dtype = checkpoint_dtype(checkpoint, self._tensors[EMBEDDING]) if settings.dtype == "auto" else settings.dtype
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._layout = KVCacheSpec(
            layers=config.layers,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            page_size=settings.page_size,
            dtype=dtype,
            world_size=group.size,
        )
        if settings.kv_dtype == "fp8":
            self._layout = structs.replace(
                self._layout, dtype=FP8_KV, model_dtype=dtype, scales=kv_scales(checkpoint, config.layers)
            )
        self._on_gpu = torch.cuda.is_available() and settings.kernels != "native"
        if self._on_gpu and (gpus := torch.cuda.device_count()) < group.size:
            raise BatonError(f"tensorParallel is {group.size}, and this worker has {gpus} of the GPUs that it needs")

    def load(self, meeting_place: socket.socket | int | None) -> ModelRunner:
        settings, config, layout, group = self._settings, self._config, self._layout, self._group
        torch.set_num_threads(max(1, (settings.threads or int(cpu_limit())) // group.size))
        if self._on_gpu and group.rank:
            torch.cuda.set_device(group.rank)
        kernels = choose_kernels(settings.kernels, settings.cpu_level, self._dtype, attention_shape(config, layout))
        batch_tokens = settings.max_batch_tokens or _default_batch_tokens(kernels.device)
        self._pool_pages(self._budget(kernels, batch_tokens, config.may_tie, loaded=False))
        if meeting_place is not None:
            group.meet(kernels.device, meeting_place)
            _require_same_kernels(kernels, group)
        model = self.decoder(self.checkpoint, kernels)
        budget = self._budget(kernels, batch_tokens, model.head is model.embedding, loaded=True)
        pages = group.least(self._pool_pages(budget), kernels.device)
        spare = budget.rest - pages * layout.of_rank(0).page_bytes
        return ModelRunner(model, layout, pages, batch_tokens, settings.max_requests, settings.max_adapters, spare)

    def decoder(self, checkpoint: Checkpoint, kernels: Kernels) -> Decoder:
        return load_decoder(checkpoint, kernels, self._dtype, self.context_tokens, self._group, self._layout.scales)

    def check_successor(self, checkpoint: Checkpoint) -> None:
        """Whether its weights can take the place of those that were loaded first."""
        config = replace(parse_config(checkpoint.config), end_tokens=self._config.end_tokens)
        ours, theirs = (
            vars(each) | {"the vision tower": parse_vision(source.config), "the head": has_head(source, each)}
            for each, source in ((self._config, self.checkpoint), (config, checkpoint))
        )
        if self._layout.scales:
            ours["KV scales"], theirs["KV scales"] = self._layout.scales, kv_scales(checkpoint, config.layers)
        require_alike(ours, theirs, checkpoint)
        check_split(config, find_tensors(checkpoint, config), self._group.size)
        find_tower(checkpoint, config)

    def _budget(self, kernels: Kernels, batch_tokens: int, tied: bool, loaded: bool) -> sizing.Budget:
        settings, config, ranks = self._settings, self._config, self._group.size
        step = sizing.step_bytes(config, batch_tokens, settings.max_requests)
        # Plain torch keeps its weights in the dtype that it computes in.
        element = kernels.activation_dtype if isinstance(kernels, TorchKernels) else self._dtype
        weights = (
            weight_bytes(self._tensors, element.itemsize, tied) // ranks + self.context_tokens * config.head_size * 4
        )
        if self._tower:
            weights += weight_bytes(self._tower, element.itemsize, tied=False)
            step += 2 * multimodal.CACHE_BYTES  # and as much again for a tile's activations
        if kernels.device.type == "cpu":
            layout, longest = self._layout.of_rank(0), min(self.context_tokens, settings.kv_cache_tokens or 1 << 31)
            step += sizing.request_bytes(layout, longest, settings.max_requests)
            step += sizing.plain_attention_bytes(layout, longest) if isinstance(kernels, TorchKernels) else 0
        return _measure(settings, kernels, weights, step, loaded)

    def _pool_pages(self, budget: sizing.Budget) -> int:
        settings = self._settings
        return sizing.pool_pages(
            budget, self._layout.of_rank(0), settings.kv_cache_tokens, self.context_tokens, settings.max_requests
        )


def require_alike(ours: dict[str, object], theirs: dict[str, object], checkpoint: Checkpoint) -> None:
    for name, value in ours.items():
        if theirs[name] != value:
            raise BatonError(
                f"{checkpoint.folder} is another model: {name} is {theirs[name]!s:.200} there, and {value!s:.200} here"
            )


def _require_same_kernels(kernels: Kernels, group: TensorParallelGroup) -> None:
    """One that had stepped down would send other shapes and dtypes than the rest."""
    code = zlib.crc32(kernels.name.encode())
    if group.least(code, kernels.device) != code:
        raise BatonError(f"Only some ranks can run the {kernels.name} kernels")


def _default_batch_tokens(device: torch.device) -> int:
    """Enough to keep the arithmetic busy. More would only make streams wait longer behind a prompt."""
    return 8192 if device.type == "cuda" else min(max(128 * torch.get_num_threads(), 256), 2048)


def context_tokens(settings: WorkerSettings, limit: int) -> int:
    if (tokens := settings.max_context_tokens or limit) > limit:
        raise BatonError(f"max_context_tokens (maxContextTokens) is {tokens}, but the model's limit is {limit}")
    return tokens


def _measure(settings: WorkerSettings, kernels: Kernels, weights: int, step: int, loaded: bool) -> sizing.Budget:
    if kernels.device.type == "cpu":
        ranks = settings.tensor_parallel
        beside = step + settings.kv_host_size // ranks
        whole = sizing.cpu_budget(settings.memory_bytes, memory_limit(), psutil.virtual_memory().total, weights, beside)
        share = min(whole.share, 1 - sizing.ADAPTER_SHARE * bool(settings.adapters_file))
        origin = "each rank's share of " * (ranks > 1) + whole.origin
        return replace(whole, total=whole.total // ranks, origin=origin, share=share)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(kernels.device)
    return sizing.cuda_budget(free + weights if loaded else free, weights, step)
