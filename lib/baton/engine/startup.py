"""From a worker's settings to a loaded model and its pool. What can be refused is refused before the weights load."""

import logging
from collections.abc import Callable

import psutil
import torch

from baton.core.card import ModelCard
from baton.core.errors import BatonError
from baton.core.layout import KVLayout
from baton.core.limits import cpu_limit, memory_limit
from baton.core.settings import WorkerSettings
from baton.core.spec import is_in_redis
from baton.engine import sizing
from baton.engine.kernels.choose import choose_kernels
from baton.engine.kernels.interface import AttentionShape, Kernels
from baton.engine.kernels.plain import PlainKernels
from baton.engine.model.config import ModelConfig, parse_config
from baton.engine.model.decoder import load_decoder
from baton.engine.model.tensors import checkpoint_dtype, count_parameters, find_tensors
from baton.engine.runner import Runner
from baton.store.source import is_folder, open_checkpoint, served_name

logger = logging.getLogger(__name__)


def start(settings: WorkerSettings, downloading: Callable[[bool], None] = lambda _: None) -> tuple[ModelCard, Runner]:
    torch.set_num_threads(settings.threads or max(1, int(cpu_limit())))
    downloading(not is_folder(settings.model))
    checkpoint = open_checkpoint(settings.model, settings.model_revision, settings.config_overrides)
    downloading(is_in_redis(settings.model))
    config = parse_config(checkpoint.config)
    tensors = find_tensors(checkpoint, config)
    context_tokens = _context_tokens(settings, config)
    layout = KVLayout(
        layers=config.layers,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        page_size=settings.page_size,
        dtype=checkpoint_dtype(checkpoint, tensors) if settings.dtype == "auto" else settings.dtype,
    )
    dtype: torch.dtype = getattr(torch, layout.dtype)
    shape = AttentionShape(config.heads, config.kv_heads, config.head_size, layout.page_size, frozenset(config.windows))
    kernels = choose_kernels(settings.kernels, settings.cpu_level, dtype, shape)
    max_batch_tokens = settings.max_batch_tokens or _default_batch_tokens(kernels.device)
    step = sizing.step_bytes(config, max_batch_tokens, settings.max_requests)

    def size_pool(tied: bool, loaded: bool) -> int:
        # Plain torch keeps its weights in the dtype that it computes in.
        element = kernels.activation_dtype if isinstance(kernels, PlainKernels) else dtype
        weights = count_parameters(config, tied) * element.itemsize + context_tokens * config.head_size * 4
        budget = _measure(settings, kernels, weights, step, loaded)
        return sizing.pool_pages(budget, layout, settings.kv_cache_tokens, context_tokens, settings.max_requests)

    size_pool(config.may_tie, loaded=False)
    model = load_decoder(checkpoint, kernels, dtype, context_tokens)
    downloading(False)
    pages = size_pool(model.head is model.embedding, loaded=True)
    card = ModelCard(
        name=settings.model_name or served_name(settings.model),
        fingerprint=checkpoint.fingerprint(),
        context_tokens=min(context_tokens, pages * layout.page_size),
        vocab_size=config.vocab_size,
        end_tokens=checkpoint.end_tokens or list(config.end_tokens),
        files=checkpoint.files,
        chat_template=settings.chat_template,
        parser=settings.parser,
    )
    runner = Runner(model, layout, pages, max_batch_tokens, settings.max_requests)
    logger.info(
        "Loaded %s: kernels %s, threads %d, dtype %s, KV pool %d tokens (%s), context %d tokens",
        card.name,
        kernels.name,
        torch.get_num_threads(),
        layout.dtype,
        pages * layout.page_size,
        sizing.mebibytes(pages * layout.page_bytes),
        card.context_tokens,
    )
    return card, runner


def _default_batch_tokens(device: torch.device) -> int:
    """Enough to keep the arithmetic busy. More would only make streams wait longer behind a prompt."""
    return 8192 if device.type == "cuda" else min(max(128 * torch.get_num_threads(), 256), 2048)


def _context_tokens(settings: WorkerSettings, config: ModelConfig) -> int:
    tokens = settings.max_context_tokens or config.context_tokens
    if tokens > config.context_tokens:
        raise BatonError(
            f"max_context_tokens (maxContextTokens) is {tokens}, but the model's limit is {config.context_tokens}"
        )
    return tokens


def _measure(settings: WorkerSettings, kernels: Kernels, weights: int, step: int, loaded: bool) -> sizing.Budget:
    if kernels.device.type == "cpu":
        beside = step + settings.kv_host_size
        return sizing.cpu_budget(settings.memory_bytes, memory_limit(), psutil.virtual_memory().total, weights, beside)
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(kernels.device)
    return sizing.cuda_budget(free + weights if loaded else free, weights, step)
