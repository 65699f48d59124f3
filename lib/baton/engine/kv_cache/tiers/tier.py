"""What every tier does, and how fast each has been.

A chunk in memory is [layers, kv_heads, pages, 2, page_size, head_size], so one layer of it is one run of bytes.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Protocol

from msgspec import Struct

log = logging.getLogger(__name__)

_TELLING_BYTES = 64 << 20  # a smaller load is mostly latency, and says little of speed
_FORGET_SECONDS = 60.0  # a tier that looks too slow is not read, and so would never be measured again
_COMPLAINT_SECONDS = 60.0


class TierCounts(Struct):
    hit_tokens: int = 0
    written_bytes: int = 0
    held_bytes: int = 0
    failures: int = 0


class ChunkMemory(Protocol):
    """The KV pool. Each call has finished with both sides when it returns."""

    def gather(self, pages: list[int], chunk: memoryview) -> None: ...

    def scatter(self, layer: int, blocks: list[tuple[memoryview, int, list[int]]]) -> None:
        """Each is one layer of a chunk, how many of its pages to skip, and where the next ones go."""


class Tier(ABC):
    """Any call may raise StoreError."""

    remote = False  # so `find` blocks, and other workers write to it too

    def __init__(self, name: str, bytes_per_second: float) -> None:
        self.name = name
        self.counts = TierCounts()
        self._hoped = self._measured = 1 / bytes_per_second
        self._measured_at = self._complained_at = -math.inf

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
    def holds(self, name: bytes) -> bool:
        """Whether this worker has the chunk. It does not count as a use."""

    @abstractmethod
    def find(self, names: list[bytes]) -> list[bool]:
        """As a Shelf's."""

    @abstractmethod
    def write(self, name: bytes, copy: Callable[[memoryview], bool]) -> bool:
        """`copy` fills a chunk, and says whether that may be kept. One thread writes."""

    @abstractmethod
    def layers(self, names: list[bytes]) -> Generator[list[memoryview], None, None]:
        """One layer of each chunk after another. They are valid until the next are asked for."""

    def tidy(self) -> None:  # noqa: B027
        """Called now and then while there is nothing to write."""

    def seconds_per_byte(self, now: float) -> float:
        return self._measured if now < self._measured_at + _FORGET_SECONDS else min(self._measured, self._hoped)

    def measured(self, size: int, seconds: float, now: float) -> None:
        before = self.seconds_per_byte(now)
        self._measured, self._measured_at = (before * _TELLING_BYTES + seconds) / (_TELLING_BYTES + size), now

    def rest(self, now: float) -> None:
        """It is not read again for a while."""
        self._measured, self._measured_at = math.inf, now

    def failed(self, cause: object, now: float) -> None:
        self.counts.failures += 1
        if now > self._complained_at + _COMPLAINT_SECONDS:
            self._complained_at = now
            log.warning("The %s tier has failed, so KV is computed instead: %s", self.name, cause)
