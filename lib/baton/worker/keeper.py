"""Takes and gives back one rank's memory."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from safetensors import SafetensorError

from baton.core.admin import TAGS, Tag
from baton.core.errors import BatonError
from baton.engine.runner import Runner
from baton.engine.startup import Loader
from baton.engine.tiers.memory import PoolChunks
from baton.store.checkpoint import Checkpoint
from baton.transfer.transport import TransferError, Transport
from baton.worker.pool_memory import memory_of


class Keeper:
    def __init__(self, loader: Loader, runner: Runner, transport: Transport | None) -> None:
        self.chunks = PoolChunks(runner.pool)
        self._loader, self._runner, self._transport = loader, runner, transport

    @property
    def released(self) -> tuple[Tag, ...]:
        held = {"weights": self._runner.has_weights, "kv_cache": len(self._runner.pool) > 0}
        return tuple(tag for tag in TAGS if not held[tag])

    def change(self, released: tuple[Tag, ...], checkpoint: Checkpoint | None) -> None:
        """All is given back before anything is taken, so that two versions never have to fit at once."""
        runner = self._runner
        if "kv_cache" in released and "kv_cache" not in self.released:
            if self._transport:
                self._transport.detach()
            self._drop_pool()
        if "weights" in released or checkpoint:
            runner.drop_weights()
        give_back(runner.kernels.device)
        with loading():
            if checkpoint:
                runner.take_weights(self._loader.decoder(checkpoint, runner.kernels))
                give_back(runner.kernels.device)
            if "kv_cache" not in released and "kv_cache" in self.released:
                self._restore_pool()
            if not self.released:
                runner.restore_replays()

    def _drop_pool(self) -> None:
        self._runner.drop_pool()
        self.chunks.attach(self._runner.pool)

    def _restore_pool(self) -> None:
        self._runner.restore_pool()
        try:
            if self._transport:
                self._transport.attach(memory_of(self._runner.pool))
        except TransferError as error:
            self._drop_pool()
            raise BatonError(f"The transport cannot register the KV pool: {error}") from None
        self.chunks.attach(self._runner.pool)


@contextmanager
def loading() -> Iterator[None]:
    """What would be fatal at the start leaves a running worker able to try again."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise BatonError("The memory is not free: another process may still hold it") from None
    except (SafetensorError, OSError) as error:
        raise BatonError(f"The weights cannot be read: {error}") from None


def give_back(device: torch.device) -> None:
    """Each allocator would keep what was freed, for this process's own use."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    with suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
