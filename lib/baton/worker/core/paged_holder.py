"""Orders a weight update or memory release: disconnect peers, flush the KV cache, change memory, reconnect."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from baton.engine.loop import Engine
from baton.protocol.admin import MemoryTag
from baton.protocol.block_hash import root_hash
from baton.protocol.kv_cache_spec import KVCacheSpec

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint


class PagedAdminTarget(ABC):
    """The part of a Holder that real and simulated workers share. A subclass has the memory and the sockets."""

    _engine: Engine
    _layout: KVCacheSpec

    @property
    def idle(self) -> bool:
        return self._engine.scheduler.idle

    @property
    @abstractmethod
    def released(self) -> tuple[MemoryTag, ...]: ...

    def change(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None:
        self._leave_peers()
        if "kv_cache" in released:
            self.flush()
        self._change_memory(released, checkpoint, source)

    def serve(self, fingerprint: str) -> bytes:
        scheduler = self._engine.scheduler
        if (root := root_hash(fingerprint, self._layout)) != scheduler.root_hash:
            self.flush()
            scheduler.root_hash = root
        if not self.released:
            self._rejoin_peers(fingerprint)
        return self.reported_root

    def flush(self) -> int:
        pages = self._engine.scheduler.pool.flush()
        self._engine.publish()
        return pages

    @property
    def reported_root(self) -> bytes:
        """The root of its block hashes, or empty if prefix caching is off."""
        scheduler = self._engine.scheduler
        return scheduler.root_hash if scheduler.pool.prefix_cache else b""

    @abstractmethod
    def _leave_peers(self) -> None:
        """Hang up, so that no peer keeps the address of a pool that is about to go."""

    @abstractmethod
    def _rejoin_peers(self, fingerprint: str) -> None: ...

    @abstractmethod
    def _change_memory(self, released: tuple[MemoryTag, ...], checkpoint: "Checkpoint | None", source: str) -> None: ...
