"""The real ends of the room protocol on loopback, around a pool of plain bytes and with no engine.

As a program it is one such end, which does its half of a room for each line that it reads, and prints the outcome.
"""

import asyncio
import ctypes
import itertools
import queue
import random
import socket
import sys
import threading
from contextlib import suppress

import numpy as np
import uvloop

from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.transfer.messages import Hello, Join, PeerIdentity, Ping
from baton.transfer.receiver import ReceiverCallbacks
from baton.transfer.sender import PageRange, SenderCallbacks, SendRequest
from baton.transfer.transports.nixl import NixlTransport, installed_variant
from baton.transfer.transports.tcp import TcpTransport
from baton.utils.framing import FrameReader, frame
from baton.utils.sockets import listen
from baton.worker.core.connector import TransferContext
from baton_decode.bootstrap_client import BootstrapClient
from baton_prefill.bootstrap_server import BootstrapServer

KV_SPEC = KVCacheSpec(layers=2, kv_heads=1, head_size=64, page_size=16, dtype="float32")
PAGES, PROMPT_DIGEST, TOKEN = 8, b"prompt", "test-pool-token"
LOOPBACK = "127.0.0.1"


class Memory:
    gpu = None
    size = PAGES * KV_SPEC.page_bytes

    def __init__(self, content):
        self.bytes = bytearray(content)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))

    def read(self, offsets, lengths, use):
        for offset, length in zip(offsets, lengths, strict=True):
            use([memoryview(self.bytes)[offset : offset + length]])

    fill = read


def one_range(source, target, length):
    """The descriptors of a WRITE."""
    return np.array([[source], [target], [length]])


KV = random.Random(0).randbytes(Memory.size)


def whole_pool_join(join_id, room):
    pages = [*range(PAGES)]
    return Join(join_id=join_id, room=room, prompt_digest=PROMPT_DIGEST, first_pages=[0], pages=pages, wait_seconds=30)


class _End:
    def __init__(self, content, transport, receives, token=TOKEN, port=0):
        self.memory = Memory(content)
        self.crashes = []  # each would have ended a worker
        self.outcomes, self.quarantined, self.released = queue.SimpleQueue(), set(), set()
        self._numbers = itertools.count()
        self.listener = listen(LOOPBACK, port)  # a sender's for rooms, and a receiver's for the TCP transport
        if transport == "nixl":
            self.transport = NixlTransport(self.memory, installed_variant(None), "ucx", receives)
        else:
            self.transport = TcpTransport(self.memory, lambda: self.listener)
        runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop, self._over = runner.get_loop(), asyncio.Event()
        self._loop.set_exception_handler(lambda _, context: self.crashes.append(context))
        self._thread = threading.Thread(target=self._run, args=[runner], daemon=True)
        self._thread.start()
        identity = PeerIdentity(fingerprint="f", transports=(transport,), kv_spec=KV_SPEC)
        self.context = TransferContext(token, identity, PAGES, self.transport, self._loop)
        self._reports = lambda _, outcome: self.outcomes.put(outcome), self.quarantined.add, self.released.add

    def __enter__(self):
        return self

    def __exit__(self, *_):
        crashes = list(self.crashes)
        self._loop.call_soon_threadsafe(self._over.set)
        self._thread.join()
        with self.listener, suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)  # which wakes a thread that is accepting
        assert not crashes

    def _run(self, runner):
        with runner:
            runner.run(self._over.wait())

    def outcome(self):
        return self.outcomes.get(timeout=20)


class SenderEnd(_End):
    def __init__(self, transport="tcp", port=0):
        super().__init__(KV, transport, False, port=port)
        self.address = self.listener.getsockname()
        self.server = BootstrapServer(self.context, self.listener.dup(), SenderCallbacks(self._compute, *self._reports))

    def offer(self, room):
        self.server.offer(SendRequest(key := next(self._numbers), room, PROMPT_DIGEST, PAGES * KV_SPEC.page_size), 30)
        return key

    def _compute(self, key, first_pages):
        (first,) = first_pages
        self.server.send_layers(range(KV_SPEC.layers), [PageRange(key, 0, first, [*range(first, PAGES)])])


class ReceiverEnd(_End):
    def __init__(self, transport="tcp", token=TOKEN):
        super().__init__(bytes(Memory.size), transport, True, token)
        self.client = BootstrapClient(self.context, ReceiverCallbacks(*self._reports))

    def join(self, address, room):
        self.memory.bytes[:] = bytes(Memory.size)
        self.client.join(address, whole_pool_join(join_id := next(self._numbers), room))
        return join_id

    def hello(self, **changes):
        ours = {"token": TOKEN, "identity": self.context.identity, "endpoint": self.transport.endpoint()}
        return Hello(**{"name": "by hand", "pool_pages": PAGES} | ours | changes)


def hand_over(sender, receiver, address=None):
    """Assert that a whole pool crosses."""
    room = random.getrandbits(63)
    sender.offer(room)
    receiver.join(address or sender.address, room)
    assert receiver.outcome().bytes == sender.outcome().bytes == len(KV) and receiver.memory.bytes == KV


class Wire:
    """A connection on which a test speaks for one end."""

    def __init__(self, connection):
        self.socket = connection
        connection.settimeout(20)

    @classmethod
    def to(cls, address):
        return cls(socket.create_connection(address))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(map(frame, messages)))

    def receive(self, kind):
        """The next message but for Pings, which must be of that kind."""
        while isinstance(message := FrameReader(kind | Ping).receive(self.socket), Ping):
            pass
        return message

    def rest(self):
        """All that comes until the other end hangs up."""
        received = b""
        try:
            while more := self.socket.recv(1 << 16):
                received += more
        except ConnectionResetError:
            pass
        return received


def _main(side, transport, port):
    with SenderEnd(transport, int(port)) if side == "sender" else ReceiverEnd(transport) as end:
        print("ready", flush=True)
        for room in map(int, sys.stdin):
            end.offer(room) if side == "sender" else end.join((LOOPBACK, int(port)), room)
            print(type(end.outcome()).__name__, end.memory.bytes == KV, len(end.crashes), flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
