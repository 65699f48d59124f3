"""The interface of a transport, which writes bytes from one worker's KV pool into another's."""

from collections.abc import Callable
from typing import Protocol

from baton.protocol.job import TransferPath
from baton.transfer.copy_ranges import CopyRange


class TransferError(Exception):
    """The peer cannot be written to. Bytes that were already sent may still land."""


class KVMemory(Protocol):
    """A KV pool as bytes."""

    address: int
    size: int
    gpu: int | None  # the device's index, or None for host memory

    def read(self, offset: int, length: int) -> memoryview:
        """The bytes, on the host."""

    def fill(self, offset: int, length: int, receive: Callable[[memoryview], None]) -> None:
        """Store what `receive` puts in the buffer that it is given."""


class Writer(Protocol):
    """A connection to one peer's pool, for one thread at a time."""

    transport: str  # "nixl" or "tcp"
    path: TransferPath | None  # the one that its WRITEs were last seen to take

    def write(self, spans: list[CopyRange]) -> None:
        """Return once every byte has landed. A frozen peer blocks it for as long as it is frozen."""

    def close(self) -> None: ...


class Transport(Protocol):
    names: tuple[str, ...]  # "nixl", "tcp" or both
    retransmits: bool  # a dead peer's kernel can go on sending to this pool, and `disconnect` does not stop that

    def endpoint(self) -> bytes:
        """What a peer needs in order to write to this pool. Anyone who has it can write."""

    def connect(self, host: str, endpoint: bytes, link: str = "") -> Writer:
        """`host` is the address that the peer's room connection came from, and `link` names that connection."""

    def disconnect(self, link: str) -> None:
        """On the target: take no more bytes from that link's Writers, if the transport can. It may block briefly."""

    def detach(self) -> None:
        """Unregister the pool. No WRITE may be in flight to it or from it, and every Writer must be closed."""

    def attach(self, memory: KVMemory) -> None:
        """Register another pool, which changes the endpoint."""
