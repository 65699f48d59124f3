"""The sockets, threads and clock around KVSender. All of it runs on the room loop, but for the WRITEs themselves."""

import asyncio
import hmac
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from baton.engine.plan import Wait
from baton.protocol.job import Failed, KVTransferred, LogprobEntry
from baton.transfer.messages import (
    HELLO_SECONDS,
    MAX_HELLO_BYTES,
    MAX_MESSAGE_BYTES,
    PING_SECONDS,
    Abort,
    Hello,
    Join,
    PeerIdentity,
    Ping,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
    differences,
)
from baton.transfer.sender import KVSender, Offer
from baton.transfer.spans import Span
from baton.transfer.transports.base import TransferError, Writer
from baton.utils.clock import active_time, active_timeout, paused_seconds
from baton.utils.framing import FrameReader, ProtocolError, frame
from baton.worker.core.connector import TransferContext
from baton.worker.ranks.writer import connect
from baton_prefill.rooms import Callbacks, Pages

log = logging.getLogger(__name__)

MAX_STRANGERS = 256  # connections that have yet to say Hello

_hellos = FrameReader[Hello](Hello, MAX_HELLO_BYTES)
_messages = FrameReader[ReceiverMessage](ReceiverMessage, MAX_MESSAGE_BYTES)


@dataclass
class _Link:
    """One guest's connection."""

    stream: asyncio.StreamWriter
    attempt: int = 0
    thread: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 1, "kv-write"))
    writer: Writer | None = None
    writing: asyncio.Future[float] | None = None
    reading: asyncio.Task[None] | None = None
    unwanted: bool = False
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, message: SenderMessage | Welcome | Refused) -> None:
        if self.stream.is_closing() or (isinstance(message, Ping) and self.stream.transport.get_write_buffer_size()):
            return
        self.stream.write(frame(message))

    def hang_up(self) -> None:
        self.unwanted = True
        if self.reading:
            self.reading.cancel()


class RoomServer:
    """`offer`, `withdraw`, `close`, `score` and `produce` may be called from any thread."""

    def __init__(self, membership: TransferContext, listener: socket.socket, callbacks: Callbacks) -> None:
        self._membership = membership
        self._loop = membership.loop
        self._callbacks = callbacks
        self._host = KVSender(membership.identity, membership.pool_pages, self, self._wrote)
        self._links: dict[str, _Link] = {}
        self._identity: PeerIdentity | None = membership.identity  # None while it has left
        self._strangers = 0
        self._watcher = ThreadPoolExecutor(1, "layers")
        # A refused connection and an orderly close both prove a death, so each needs the death of every rank.
        self._keeping_listener = membership.ranks.open_lines(held=listener.fileno())
        listening = asyncio.start_server(self._serve, sock=listener)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        membership.seats.append(self)
        self._loop.call_soon_threadsafe(self._tick)

    def offer(self, offer: Offer, wait_seconds: float) -> None:
        self._loop.call_soon_threadsafe(lambda: self._host.offer(offer, active_time() + wait_seconds))

    def withdraw(self, key: int) -> None:
        self._loop.call_soon_threadsafe(self._host.withdraw, key)

    def close(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._loop.call_soon_threadsafe(lambda: self._host.close(rooms, failure, active_time() + wait_seconds))

    def score(self, key: int, scores: list[LogprobEntry]) -> None:
        self._loop.call_soon_threadsafe(self._host.score, key, scores)

    def produce(self, layers: range, final: list[Pages], written: Wait | None = None) -> None:
        if written:
            # On a GPU the layer has only been launched, and the engine's thread must go on to launch the next.
            self._watcher.submit(self._produce_when, written, layers, final)
            return
        now = active_time()
        for pages in final:
            self._loop.call_soon_threadsafe(self._host.produce, pages.key, layers, pages.first, pages.sources, now)

    async def leave(self) -> None:
        self._identity = None
        for link in list(self._links.values()):
            link.hang_up()
            await link.closed.wait()

    async def rejoin(self, identity: PeerIdentity) -> None:
        self._identity = identity

    def send(self, peer: str, message: SenderMessage) -> None:
        self._links[peer].send(message)

    def write(self, peer: str, spans: list[Span]) -> None:
        link = self._links[peer]
        assert link.writer
        link.writing = self._loop.run_in_executor(link.thread, _timed_write, link.writer, spans)
        link.writing.add_done_callback(partial(self._written, peer))

    def start(self, key: int, first_page: int) -> None:
        self._callbacks.start(key, first_page)

    def finish(self, key: int, outcome: KVTransferred | Failed) -> None:
        self._callbacks.finish(key, outcome)

    def quarantine(self, key: int) -> None:
        self._callbacks.quarantine(key)

    def release(self, key: int) -> None:
        self._callbacks.release(key)

    def _wrote(self, key: int, layers: range, size: int, began: float, ended: float) -> None:
        if wrote := self._membership.wrote:
            paused = paused_seconds()  # timelines are on the monotonic clock
            wrote(key, layers, size, began + paused, ended + paused)

    def _produce_when(self, written: Wait, layers: range, final: list[Pages]) -> None:
        written()
        self.produce(layers, final)

    def _written(self, peer: str, write: asyncio.Future[float]) -> None:
        link = self._links[peer]
        assert link.writer
        link.writing = None
        try:
            seconds = write.result()
        except TransferError as error:
            log.warning("A KV write to %r failed: %s", peer, error)
            self._host.write_failed(peer, str(error))
            link.hang_up()
        else:
            self._host.landed(peer, active_time(), seconds, link.writer.path)

    def _tick(self) -> None:
        self._host.tick(active_time())
        self._loop.call_later(PING_SECONDS, self._tick)

    async def _serve(self, reader: asyncio.StreamReader, stream: asyncio.StreamWriter) -> None:
        link = _Link(stream)
        try:
            hello = await self._hear_hello(reader)
            if not hmac.compare_digest(hello.token.encode(), self._membership.token.encode()):
                link.send(Refused("the pool token is wrong"))
            elif not self._identity:
                if not self._links:  # since any answer says that no WRITE is in flight
                    link.send(Refused("its memory is released", lasting=False))
            elif unlike := differences(self._identity, hello.identity):
                link.send(Refused("; ".join(unlike)))
            else:
                await self._host_guest(hello, reader, link)
        except ProtocolError as error:
            log.warning("Dropped a room connection: %s", error)
        except (OSError, EOFError):
            pass
        finally:
            stream.close()

    async def _hear_hello(self, reader: asyncio.StreamReader) -> Hello:
        if self._strangers >= MAX_STRANGERS:
            raise ProtocolError(f"{MAX_STRANGERS} others have yet to say who they are")
        self._strangers += 1
        try:
            async with active_timeout(HELLO_SECONDS):
                return await _hellos.read(reader)
        finally:
            self._strangers -= 1

    async def _host_guest(self, hello: Hello, reader: asyncio.StreamReader, link: _Link) -> None:
        name, address, identity = hello.name, link.stream.get_extra_info("peername"), self._identity
        # Any answer tells the guest that its earlier connections have no WRITE in flight.
        async with active_timeout(HELLO_SECONDS):  # by when the guest has given this one up
            while other := self._links.get(name):
                if other.attempt > hello.attempt:
                    return
                other.hang_up()
                await other.closed.wait()
        if not address or reader.at_eof() or link.stream.is_closing() or identity is not self._identity:
            return
        self._links[name], link.attempt = link, hello.attempt
        try:
            membership = self._membership
            lines = membership.ranks.open_lines(held=link.stream.get_extra_info("socket").fileno())
            terms = membership.transport, membership.identity.layout, lines, address[0], hello
            link.writer = await self._loop.run_in_executor(link.thread, connect, *terms)
            if not link.unwanted:
                await self._converse(hello, reader, link)
            await self._loop.run_in_executor(link.thread, link.writer.close)
        except TransferError as error:
            link.send(Refused(f"the transport cannot reach the decode worker: {error}", lasting=False))
        finally:
            link.thread.shutdown(wait=False)
            del self._links[name]
            link.closed.set()

    async def _converse(self, hello: Hello, reader: asyncio.StreamReader, link: _Link) -> None:
        assert link.writer
        self._host.connected(hello.name, hello.pool_pages, link.writer.transport)
        link.send(Welcome())
        link.reading = asyncio.create_task(self._read(hello.name, reader, link.stream))
        await asyncio.wait([link.reading])
        self._host.disconnected(hello.name)
        # The guest takes an orderly close as proof that nothing more will be written.
        while link.writing:
            await asyncio.wait([link.writing])
        self._host.forget(hello.name)

    async def _read(self, name: str, reader: asyncio.StreamReader, stream: asyncio.StreamWriter) -> None:
        try:
            while True:
                match await _messages.read(reader):
                    case Join() as join:
                        self._host.join(name, join, active_time())
                    case Abort(ticket):
                        self._host.abort(name, ticket)
                await stream.drain()  # so that answers cannot pile up for a guest that does not read
        except ProtocolError as error:
            log.warning("Dropped the room connection of %r: %s", name, error)
        except (OSError, EOFError):
            pass


def _timed_write(writer: Writer, spans: list[Span]) -> float:
    began = active_time()
    writer.write(spans)
    return active_time() - began
