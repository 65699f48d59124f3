"""One rank's device memory: releasing and restoring its weights and KV pool."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from safetensors import SafetensorError

from baton.engine.executor.model_runner import ModelRunner
from baton.engine.kv_cache.tiers.pool_copy import PoolChunkCopier
from baton.engine.loader import ModelLoader
from baton.protocol.admin import MEMORY_TAGS, MemoryTag
from baton.store.weights.checkpoint import Checkpoint
from baton.transfer.transports.base import TransferError, Transport
from baton.utils.errors import BatonError
from baton.utils.gc_tuning import trim_heap
from baton.worker.core.kv_memory import memory_of


class MemoryManager:
    def __init__(self, loader: ModelLoader, runner: ModelRunner, transport: Transport | None) -> None:
        self.chunks = PoolChunkCopier(runner.pool)
        self._loader, self._runner, self._transport = loader, runner, transport

    @property
    def released(self) -> tuple[MemoryTag, ...]:
        held = {"weights": self._runner.has_weights, "kv_cache": len(self._runner.pool) > 0}
        return tuple(tag for tag in MEMORY_TAGS if not held[tag])

    def change(self, released: tuple[MemoryTag, ...], checkpoint: Checkpoint | None) -> None:
        """Memory is freed before any is allocated, so that two versions never have to fit at once."""
        runner = self._runner
        if "kv_cache" in released and "kv_cache" not in self.released:
            if self._transport:
                self._transport.detach()
            self._drop_pool()
        if "weights" in released or checkpoint:
            runner.set_weights(None)
        free_unused_memory(runner.kernels.device)
        with recoverable_load():
            if checkpoint:
                model = self._loader.load_model(checkpoint, runner.kernels)
                runner.set_weights(model, self._loader.load_draft_model(model, checkpoint))
                free_unused_memory(runner.kernels.device)
            if "kv_cache" not in released and "kv_cache" in self.released:
                self._restore_pool()
            if not self.released:
                runner.restore_graphs()

    def _drop_pool(self) -> None:
        self._runner.drop_pool()
        self.chunks.attach(self._runner.pool)

    def _restore_pool(self) -> None:
        self._runner.restore_pool()
        try:
            if self._transport:
                self._transport.attach(memory_of(self._runner.memory))
        except TransferError as error:
            self._drop_pool()
            raise BatonError(f"The transport cannot register the KV pool: {error}") from None
        self.chunks.attach(self._runner.pool)


@contextmanager
def recoverable_load() -> Iterator[None]:
    """Turns errors that are fatal at start-up into a BatonError, so that a running worker can try again."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise BatonError("The memory is not free: another process may still hold it") from None
    except (SafetensorError, OSError) as error:
        raise BatonError(f"The weights cannot be read: {error}") from None


def free_unused_memory(device: torch.device) -> None:
    """Returns freed memory to the system. Python, torch and malloc would each keep it for this process."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    trim_heap()
