"""The interface of a cache tier, and its measured speed.

A tier stores chunks, each under the block hash of its last page. A chunk in memory has all of the model's layers, as
[layers, kv_heads, pages, planes, page_size, head_size], so one layer of it is one run of bytes.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import Protocol

from msgspec import Struct

log = logging.getLogger(__name__)

_SMOOTHING_BYTES = 64 << 20  # A smaller load is mostly latency, and says little about bandwidth.
_FORGET_SECONDS = 60.0  # A tier that looks too slow is not read, so its speed must be forgotten to be measured again.
_WARNING_SECONDS = 60.0


class TierStats(Struct):
    hit_tokens: int = 0
    written_bytes: int = 0
    held_bytes: int = 0
    failures: int = 0


class ChunkCopier(Protocol):
    """Copies between the KV pool and chunks. Each copy has finished when the call returns."""

    def gather(self, pages: list[int], chunk: memoryview) -> None:
        """Copy these pages of every pool layer into `chunk`."""

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        """Fill pages of a pool layer. Each item has one layer of a chunk, its pages to skip, and the target pages."""


class Tier(ABC):
    """Any call may raise StoreError."""

    remote = False  # If it is, `find` blocks, and other workers write to it too.

    def __init__(self, name: str, bytes_per_second: float) -> None:
        self.name = name
        self.counts = TierStats()
        self._assumed = self._measured = 1 / bytes_per_second
        self._measured_at = self._warned_at = -math.inf

    @property
    def available(self) -> bool:
        return True

    @property
    @abstractmethod
    def capacity(self) -> int:
        """In chunks."""

    @property
    @abstractmethod
    def held_bytes(self) -> int: ...

    @abstractmethod
    def holds(self, block_hash: bytes) -> bool:
        """Whether this worker has the chunk. It does not count as a use."""

    @abstractmethod
    def find(self, hashes: list[bytes]) -> list[bool]:
        """Return which chunks the tier has, and mark them used, like StorageBackend.find."""

    @abstractmethod
    def write(self, block_hash: bytes, copy: Callable[[memoryview], bool]) -> bool:
        """Store a chunk. `copy` fills a buffer, and returns whether it may be kept. Only one thread writes."""

    @abstractmethod
    def read(self, hashes: list[bytes], layers: Iterable[int]) -> Generator[list[memoryview], None, None]:
        """For each of these layers, yield its block in every chunk. A block is valid until the next is asked for."""

    def tidy(self) -> None:  # noqa: B027
        """Called now and then while there is nothing to write."""

    def seconds_per_byte(self, now: float) -> float:
        return self._measured if now < self._measured_at + _FORGET_SECONDS else min(self._measured, self._assumed)

    def measured(self, size: int, seconds: float, now: float) -> None:
        before = self.seconds_per_byte(now)
        self._measured, self._measured_at = (before * _SMOOTHING_BYTES + seconds) / (_SMOOTHING_BYTES + size), now

    def back_off(self, now: float) -> None:
        """Stop reading the tier for a while."""
        self._measured, self._measured_at = math.inf, now

    def failed(self, cause: object, now: float) -> None:
        self.counts.failures += 1
        if now > self._warned_at + _WARNING_SECONDS:
            self._warned_at = now
            log.warning("The %s tier has failed, so KV is computed instead: %s", self.name, cause)
