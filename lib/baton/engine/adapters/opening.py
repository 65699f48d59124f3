"""Reads adapters for one worker's model, and refuses one that its slots could not grow to hold."""

from collections.abc import Iterable
from pathlib import Path

import torch

from baton.core.errors import BatonError
from baton.core.settings import WorkerSettings
from baton.core.spec import is_in_redis
from baton.engine.adapters.peft import Adapter, read_adapter
from baton.engine.runner import Runner
from baton.engine.sizing import mebibytes
from baton.store.source import is_folder


def open_adapter(settings: WorkerSettings, runner: Runner, folder: Path, others: Iterable[Adapter]) -> Adapter:
    from_hub = not is_folder(settings.model) and not is_in_redis(settings.model)
    names = [settings.model, settings.model_name or settings.model] if from_hub else []
    adapter = read_adapter(folder, runner.config, runner.dtype, names)
    if runner.pool.is_cuda:
        needed = runner.adapters.slot_bytes([adapter, *others]) + adapter.values.nbytes
        unused = torch.cuda.memory_reserved(device := runner.pool.device) - torch.cuda.memory_allocated(device)
        if needed > (free := torch.cuda.mem_get_info(device)[0] + unused) // 2:  # the rest is for steps
            raise BatonError(
                f"Slots for it would take {mebibytes(needed)} more of each GPU, and {mebibytes(free)} are left. "
                "Lower kvCacheTokens or maxAdapters."
            )
    return adapter
