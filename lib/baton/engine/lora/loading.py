"""Loads a LoRA adapter for one worker's model, unless the worker's memory could not hold it."""

from collections.abc import Iterable
from pathlib import Path

import torch

from baton.config.settings import WorkerSettings
from baton.config.spec import is_in_redis
from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.sizing import mebibytes
from baton.engine.lora.peft import LoRAWeights, read_adapter
from baton.store.weights import files
from baton.store.weights.source import is_folder
from baton.utils.errors import BatonError

_LOADING_COPIES = 4  # the file, its tensors, those in the model's dtype, and those joined


def open_adapter(
    settings: WorkerSettings, runner: ModelRunner, folder: Path, others: Iterable[LoRAWeights]
) -> LoRAWeights:
    from_hub = not is_folder(settings.model) and not is_in_redis(settings.model)
    names = [settings.model, settings.model_name or settings.model] if from_hub else []
    held, slots = list(others), runner.adapters
    if not runner.pool.is_cuda:
        _require_memory(_LOADING_COPIES * _file_bytes(folder), held, runner)
    adapter = read_adapter(folder, slots.targets, runner.dtype, names)
    if not runner.pool.is_cuda:
        _require_memory(0, [adapter, *held], runner)
    else:
        unused = torch.cuda.memory_reserved(device := runner.pool.device) - torch.cuda.memory_allocated(device)
        needed = slots.slot_bytes([adapter, *held]) + adapter.values.nbytes
        _require_gpu_memory(needed, torch.cuda.mem_get_info(device)[0] + unused + slots.slot_bytes())
    return adapter


def _require_gpu_memory(needed: int, available: int) -> None:
    """Both count the slots that exist, so that however they grow, half is left for steps and the adapters' graphs."""
    if needed > available // 2:
        raise BatonError(
            f"With it, slots would take {mebibytes(needed)} of each GPU, and may take half of the "
            f"{mebibytes(available)} that the weights and the KV pool leave. Lower kvCacheTokens or maxAdapters."
        )


def _file_bytes(folder: Path) -> int:
    try:
        return (folder / files.ADAPTER_WEIGHTS).stat().st_size
    except (OSError, ValueError):
        return 0  # reading it will say why


def _require_memory(loading: int, adapters: list[LoRAWeights], runner: ModelRunner) -> None:
    """On a CPU, adapters and their slots must fit beside a full KV pool."""
    needed = loading + sum(each.values.nbytes for each in adapters) + runner.adapters.slot_bytes(adapters)
    if needed > runner.spare_bytes:
        raise BatonError(
            f"With it, adapters would take {mebibytes(needed)}, and the KV pool leaves "
            f"{mebibytes(runner.spare_bytes)}. Raise the memory limit, or lower kvCacheTokens or maxAdapters."
        )
