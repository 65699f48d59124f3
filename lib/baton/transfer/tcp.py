"""The TCP transport, for where NIXL is not installed. The target acknowledges each write once it is in its pool."""

import hmac
import ipaddress
import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated

import msgspec

from baton.core.framing import FrameReader, ProtocolError, frame, receive_into
from baton.core.job import TransferPath
from baton.transfer.messages import HELLO_SECONDS
from baton.transfer.spans import Span
from baton.transfer.transport import Memory, TransferError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
CONNECT_SECONDS = 0.6 * HELLO_SECONDS  # so that the guest is still there to hear why it was refused
_KEY_BYTES = 32
_LANDED = b"\1"
_ranges = FrameReader[list[tuple[int, int]]](list[tuple[int, int]])


class _Endpoint(msgspec.Struct):
    host: str | None  # None: the target listens on every interface
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    key: Annotated[bytes, msgspec.Meta(min_length=_KEY_BYTES, max_length=_KEY_BYTES)]


class TcpTransport:
    name = "tcp"

    def __init__(self, memory: Memory, listen: Callable[[], socket.socket]) -> None:
        """`listen` is called only if this side is ever a target."""
        self._listen = listen
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self.attach(memory)

    def attach(self, memory: Memory) -> None:
        self._memory = memory
        self._key = secrets.token_bytes(_KEY_BYTES)

    def detach(self) -> None:
        self._key = secrets.token_bytes(_KEY_BYTES)  # which nobody has
        del self._memory

    def endpoint(self) -> bytes:
        host, port = self._listener.getsockname()[:2]
        return msgspec.msgpack.encode(_Endpoint(None if host in ("0.0.0.0", "::") else host, port, self._key))

    def connect(self, host: str, endpoint: bytes) -> "_TcpWriter":
        try:
            target = msgspec.msgpack.decode(endpoint, type=_Endpoint)
            address = ipaddress.ip_address(target.host or host)
            connection = socket.create_connection((str(address), target.port), CONNECT_SECONDS)
            _tune(connection)
            # When this process dies, its kernel drops the unsent bytes, and does not go on retransmitting them.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(target.key)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TransferError(str(error)) from error
        return _TcpWriter(connection, self._memory)

    @cached_property
    def _listener(self) -> socket.socket:
        listener = self._listen()
        listener.setblocking(True)
        threading.Thread(target=self._accept, args=[listener], name="kv-accept", daemon=True).start()
        return listener

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0 and self._slots.acquire():
            try:
                connection, _ = listener.accept()
            except OSError:  # the peer has left, or descriptors have run out for now
                self._slots.release()
                time.sleep(0.1)
            else:
                threading.Thread(target=self._serve, args=[connection], name="kv-receive", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            self._check_key(connection)
            _tune(connection)
            while True:
                self._receive_write(connection)
        except ProtocolError as error:
            log.warning("Dropped a KV connection: %s", error)
        except (OSError, EOFError):
            pass  # The room protocol deals with a lost peer.
        finally:
            connection.close()
            self._slots.release()

    def _check_key(self, connection: socket.socket) -> None:
        key = bytearray(_KEY_BYTES)
        connection.settimeout(HELLO_SECONDS)
        receive_into(connection, memoryview(key))
        if not hmac.compare_digest(key, self._key):
            raise ProtocolError("wrong key")

    def _receive_write(self, connection: socket.socket) -> None:
        ranges = _ranges.receive(connection)
        if not all(0 <= offset <= offset + length <= self._memory.size for offset, length in ranges):
            raise ProtocolError("a range lies outside the pool")
        for offset, length in ranges:
            self._memory.fill(offset, length, partial(receive_into, connection))
        connection.sendall(_LANDED)


class _TcpWriter:
    path: TransferPath | None = "tcp"

    def __init__(self, connection: socket.socket, memory: Memory) -> None:
        self._connection, self._memory = connection, memory

    def write(self, spans: list[Span]) -> None:
        try:
            self._connection.sendall(frame([(span.target, span.length) for span in spans]))
            for span in spans:
                self._connection.sendall(self._memory.read(span.source, span.length))
            if self._connection.recv(1) != _LANDED:
                raise TransferError("the target closed the connection")
        except OSError as error:
            raise TransferError(str(error)) from error

    def close(self) -> None:
        self._connection.close()


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # so that a vanished peer's thread ends some day
