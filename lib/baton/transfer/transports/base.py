"""The interface of a transport, which writes bytes from one worker's KV pool into another's."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from baton.protocol.job import TransferPath

if TYPE_CHECKING:
    from baton.transfer.descriptors import Descriptors, Int64Array

MAX_PIECES = 1024  # Linux takes this many buffers in one call.
UsePieces = Callable[[list[memoryview]], None]


class TransferError(Exception):
    """The peer cannot be written to. Bytes that were already sent may still land."""


class Region(Protocol):
    address: int
    size: int
    gpu: int | None  # the device's index, or None for host memory


class KVMemory(Region, Protocol):
    """A KV pool as bytes."""

    def read(self, offsets: "Int64Array", lengths: "Int64Array", send: UsePieces) -> None:
        """Give `send` the bytes of these ranges in order, up to MAX_PIECES at a time, valid during that call."""

    def fill(self, offsets: "Int64Array", lengths: "Int64Array", receive: UsePieces) -> None:
        """Store in these ranges what `receive` puts in each piece. Nothing lands after this returns or raises."""


class Writer(Protocol):
    """A connection to one peer's pool, for one thread at a time."""

    transport: str  # "nixl" or "tcp"
    path: TransferPath | None  # the one that its WRITEs were last seen to take

    def write(self, descriptors: "Descriptors") -> None:
        """Return once every byte has landed. A frozen peer blocks it for as long as it is frozen."""

    def close(self) -> None: ...


class RankToRankWriter(Writer, Protocol):
    def post(self, descriptors: "Descriptors") -> Callable[[], None]:
        """Start a WRITE. Call the result once, before the next WRITE: it waits for the end, as `write` does."""


class Transport(Protocol):
    names: tuple[str, ...]  # "nixl", "tcp" or both
    retransmits: bool  # a dead peer's kernel can go on sending to this pool, and `disconnect` does not stop that

    def endpoint(self) -> bytes:
        """What a peer needs in order to write to this pool. Anyone who has it can write."""

    def connect(self, host: str, endpoint: bytes, link: str = "", splits_pages: bool = False) -> RankToRankWriter:
        """`host` is the address that the peer's room connection came from, and `link` names that connection.

        `splits_pages` says that every range will be a few heads of one page, as between unequal ranks.
        """

    def disconnect(self, link: str) -> None:
        """On the target: take no more bytes from that link's Writers, if the transport can. It may block briefly."""

    def detach(self) -> None:
        """Unregister the pool. No WRITE may be in flight to it or from it, and every Writer must be closed."""

    def attach(self, memory: KVMemory) -> None:
        """Register another pool, which changes the endpoint."""
