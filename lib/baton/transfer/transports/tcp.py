"""The keyed TCP transport. A writer sends the endpoint's key and a digest of its link's name, and then its writes.

The target answers the key, and each write once it is in its pool, with one byte. It never sends anything else.
"""

import hashlib
import hmac
import ipaddress
import logging
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from baton.protocol.job import TransferPath
from baton.transfer.descriptors import Descriptors
from baton.transfer.messages import HELLO_SECONDS
from baton.transfer.transports.base import KVMemory, TransferError
from baton.utils.clock import active_time
from baton.utils.framing import FrameReader, ProtocolError, frame

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
CONNECT_SECONDS = 0.6 * HELLO_SECONDS  # so that decode is still connected when it is told why it was refused
_KEY_BYTES = _LINK_BYTES = 32
_ACK = b"\1"
_MORE_FOLLOWS = getattr(socket, "MSG_MORE", 0)  # Only Linux has it.
_WIRE_INTEGER = np.dtype("<i8")
_ranges = FrameReader[bytes](bytes)  # all the offsets, and then all the lengths

_Result = TypeVar("_Result")


class _Endpoint(msgspec.Struct):
    host: str | None  # None: the target listens on every interface
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    key: Annotated[bytes, msgspec.Meta(min_length=_KEY_BYTES, max_length=_KEY_BYTES)]


@dataclass(frozen=True)
class _Receiver:
    link: bytes  # its digest
    thread: threading.Thread


class TcpTransport:
    names: tuple[str, ...] = ("tcp",)
    retransmits = False

    def __init__(self, memory: KVMemory, listen: Callable[[], socket.socket]) -> None:
        """`listen` is called only if this side is ever a target."""
        self._listen = listen
        self._slots = threading.Semaphore(MAX_CONNECTIONS)
        self._lock = threading.Lock()
        self._receivers: dict[socket.socket, _Receiver] = {}  # the connections that have shown the key
        self.attach(memory)

    def attach(self, memory: KVMemory) -> None:
        self._memory = memory
        self._key = secrets.token_bytes(_KEY_BYTES)

    def detach(self) -> None:
        self._key = secrets.token_bytes(_KEY_BYTES)  # No peer has this key.
        self._stop_receivers(lambda _: True)
        del self._memory

    def endpoint(self) -> bytes:
        host, port = self._listener.getsockname()[:2]
        return msgspec.msgpack.encode(_Endpoint(None if host in ("0.0.0.0", "::") else host, port, self._key))

    def connect(self, host: str, endpoint: bytes, link: str = "", splits_pages: bool = False) -> "_TcpWriter":
        deadline = active_time() + CONNECT_SECONDS
        try:
            target = msgspec.msgpack.decode(endpoint, type=_Endpoint)
            address = str(ipaddress.ip_address(target.host or host)), target.port
            connection = _by_deadline(deadline, partial(socket.create_connection, address))
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TransferError(str(error)) from error
        try:
            # When this process dies, its kernel drops the unsent bytes, and does not go on retransmitting them.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(target.key + _digest(link))
            _receive_by(deadline, connection, len(_ACK))  # so the target knows this connection before any Join
            _tune(connection)
        except (OSError, EOFError) as error:
            connection.close()
            raise TransferError(str(error) or "the target refused the key") from error
        return _TcpWriter(connection, self._memory)

    def disconnect(self, link: str) -> None:
        self._stop_receivers(_digest(link).__eq__)

    def _stop_receivers(self, chosen: Callable[[bytes], bool]) -> None:
        """Return once their threads have ended, since a socket that is shut still gives what it had buffered."""
        with self._lock:
            stopping = {connection: each for connection, each in self._receivers.items() if chosen(each.link)}
            for connection in stopping:
                with suppress(OSError):  # the peer has reset it
                    connection.shutdown(socket.SHUT_RDWR)
        for receiver in stopping.values():
            receiver.thread.join()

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
            self._authenticate(connection)
            _tune(connection)
            while True:
                self._receive_write(connection)
        except ProtocolError as error:
            log.warning("Dropped a KV connection: %s", error)
        except (OSError, EOFError):
            pass  # The room protocol deals with a lost peer.
        finally:
            with self._lock:
                self._receivers.pop(connection, None)
            connection.close()
            self._slots.release()

    def _authenticate(self, connection: socket.socket) -> None:
        hello = _receive_by(active_time() + HELLO_SECONDS, connection, _KEY_BYTES + _LINK_BYTES)
        with self._lock:
            if not hmac.compare_digest(hello[:_KEY_BYTES], self._key):
                raise ProtocolError("wrong key")
            self._receivers[connection] = _Receiver(hello[_KEY_BYTES:], threading.current_thread())
        connection.sendall(_ACK)

    def _receive_write(self, connection: socket.socket) -> None:
        ranges, size = _ranges.receive(connection), self._memory.size
        if not ranges or len(ranges) % (2 * _WIRE_INTEGER.itemsize):
            raise ProtocolError("a write has no ranges, or a part of one")
        offsets, lengths = np.frombuffer(ranges, _WIRE_INTEGER).reshape(2, -1)
        if ((offsets < 0) | (lengths <= 0) | (lengths > size - offsets)).any():
            raise ProtocolError("a range is empty or lies outside the pool")
        self._memory.fill(offsets, lengths, partial(_receive_all, connection))
        connection.sendall(_ACK)


class _TcpWriter:
    transport = "tcp"
    path: TransferPath | None = "tcp"

    def __init__(self, connection: socket.socket, memory: KVMemory) -> None:
        self._connection, self._memory = connection, memory
        self._send_thread = ThreadPoolExecutor(1, "kv-send")  # Its thread starts at the first post.

    def write(self, descriptors: Descriptors) -> None:
        try:
            self._connection.sendall(frame(descriptors[1:].astype(_WIRE_INTEGER, copy=False).tobytes()), _MORE_FOLLOWS)
            self._memory.read(descriptors[0], descriptors[2], partial(_send_all, self._connection))
            if self._connection.recv(1) != _ACK:
                raise TransferError("the target closed the connection")
        except OSError as error:
            raise TransferError(str(error)) from error

    def post(self, descriptors: Descriptors) -> Callable[[], None]:
        return self._send_thread.submit(self.write, descriptors).result

    def close(self) -> None:
        self._send_thread.shutdown()
        self._connection.close()


def _send_all(connection: socket.socket, pieces: list[memoryview]) -> None:
    while pieces:
        pieces = _after(pieces, connection.sendmsg(pieces))


def _receive_all(connection: socket.socket, pieces: list[memoryview]) -> None:
    while pieces:
        if not (received := connection.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0]):
            raise EOFError
        pieces = _after(pieces, received)


def _after(pieces: list[memoryview], done: int) -> list[memoryview]:
    """What is left after that many bytes."""
    for index, piece in enumerate(pieces):
        if done < len(piece):
            return [piece[done:], *pieces[index + 1 :]]
        done -= len(piece)
    return []


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # so that a vanished peer's thread ends some day


def _digest(link: str) -> bytes:
    return hashlib.sha256(link.encode()).digest()


def _receive_by(deadline: float, connection: socket.socket, size: int) -> bytes:
    def receive(seconds: float) -> bytes:
        connection.settimeout(seconds)
        return connection.recv(size - len(received))

    received = b""
    while len(received) < size:
        if not (more := _by_deadline(deadline, receive)):
            raise EOFError
        received += more
    return received


def _by_deadline(deadline: float, attempt: Callable[[float], _Result]) -> _Result:
    """`attempt` takes a socket's time-out. That runs on through a pause of the machine, and `deadline` does not."""
    while (seconds := deadline - active_time()) > 0:
        with suppress(TimeoutError):
            return attempt(seconds)
    raise TimeoutError("timed out")
