"""Typed messages on a byte stream: a 4-byte length, then MessagePack."""

import asyncio
import socket
from typing import Any, Generic, TypeVar

import msgspec

MAX_FRAME_BYTES = 64 << 20
_HEADER_BYTES = 4

Message = TypeVar("Message")


class ProtocolError(Exception):
    """The peer sent something that is not a valid message."""


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        received = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not received:
            raise EOFError
        buffer = buffer[received:]


class FrameReader(Generic[Message]):
    """Reads messages from an asyncio stream or a blocking socket. Both raise EOFError once the peer has closed."""

    def __init__(self, kinds: Any, limit: int = MAX_FRAME_BYTES) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kinds)
        self._limit = limit

    async def read(self, stream: asyncio.StreamReader) -> Message:
        length = self._length(await stream.readexactly(_HEADER_BYTES))
        return self._decode(await stream.readexactly(length))

    def receive(self, connection: socket.socket) -> Message:
        header = bytearray(_HEADER_BYTES)
        receive_into(connection, memoryview(header))
        body = bytearray(self._length(header))
        receive_into(connection, memoryview(body))
        return self._decode(body)

    def _length(self, header: bytes | bytearray) -> int:
        length = int.from_bytes(header)
        if length > self._limit:
            raise ProtocolError(f"a message of {length} bytes exceeds the limit of {self._limit}")
        return length

    def _decode(self, body: bytes | bytearray) -> Message:
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(str(error)) from None
