"""The messages between the leader and its followers."""

import socket
from typing import Any, Generic, TypeVar

from msgspec import Struct

from baton.engine.plan import StepPlan
from baton.protocol.admin import MemoryTag
from baton.protocol.job import TransferPath
from baton.transfer.copy_ranges import KVPoolPair
from baton.utils.framing import FrameReader, frame

_MAX_BYTES = 2**32 - 1  # both ends are ours

_Message = TypeVar("_Message")


class InitRank(Struct):
    rank: int
    settings: str  # as JSON
    rendezvous_port: int
    fingerprint: str | None  # of a model in Redis, which may have been pushed again meanwhile
    receives: bool | None  # whether it receives KV, or None if the worker is in no pool


class RankReady(Struct):
    endpoint: bytes = b""
    refusal: str | None = None


class ExecuteStep(Struct, tag=True):
    plan: StepPlan
    has_hooks: bool


class ApplyMemoryState(Struct, tag=True):
    """Release or restore memory, or load other weights. It is sent between steps, and answered with RankReady."""

    released: tuple[MemoryTag, ...]
    source: str | None  # of weights to load
    fingerprint: str | None  # as in InitRank


class ConnectPeer(Struct, tag=True):
    host: str
    endpoints: list[bytes]
    link: str
    pools: KVPoolPair


class DisconnectPeer(Struct, tag=True):
    link: str


class WriteKV(Struct, tag=True):
    descriptors: bytes  # between the unsharded pools


class GatherPages(Struct, tag=True):
    pages: list[int]


class ScatterPages(Struct, tag=True):
    layer: int
    blocks: list[tuple[bytes, int, list[int]]]


class PingRank(Struct, tag=True):
    pass


RankCall = ConnectPeer | DisconnectPeer | WriteKV | GatherPages | ScatterPages | PingRank


class RankReply(Struct):
    error: str | None = None
    path: TransferPath | None = None
    content: bytes = b""


class RankChannel(Generic[_Message]):
    def __init__(self, connection: socket.socket, message_type: Any) -> None:
        self.socket = connection
        self._reader = FrameReader[_Message](message_type, _MAX_BYTES)

    def send(self, message: object) -> None:
        self.socket.sendall(frame(message))

    def receive(self) -> _Message:
        return self._reader.receive(self.socket)
