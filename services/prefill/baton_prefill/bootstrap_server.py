"""The sockets, threads and clock around KVSender. All of it runs on the room loop, except the WRITEs themselves."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from baton.engine.plan import Wait
from baton.transfer.copy_ranges import LayerCopy
from baton.transfer.descriptors import descriptors_of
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
from baton.transfer.sender import KVSender, KVSource, SenderCallbacks
from baton.transfer.transports.base import TransferError, Writer
from baton.utils.clock import active_time, active_timeout
from baton.utils.framing import FrameReader, ProtocolError, frame
from baton.worker.core.connector import TransferContext
from baton.worker.tensor_parallel.writer import connect
from baton_prefill.connector import BootstrapServerBase

log = logging.getLogger(__name__)

MAX_UNAUTHENTICATED = 256  # connections that have not sent their Hello yet

_hellos = FrameReader[Hello](Hello, MAX_HELLO_BYTES)
_messages = FrameReader[ReceiverMessage](ReceiverMessage, MAX_MESSAGE_BYTES)


@dataclass
class _Link:
    """One receiver's connection."""

    stream: asyncio.StreamWriter
    attempt: int = 0
    thread: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, 1, "kv-write"))
    writer: Writer | None = None
    writing: asyncio.Future[float] | None = None
    reading: asyncio.Task[None] | None = None
    closing: bool = False
    closed: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, message: SenderMessage | Welcome | Refused) -> None:
        if self.stream.is_closing() or (isinstance(message, Ping) and self.stream.transport.get_write_buffer_size()):
            return
        self.stream.write(frame(message))

    def close(self) -> None:
        self.closing = True
        if self.reading:
            self.reading.cancel()


class BootstrapServer(BootstrapServerBase):
    def __init__(self, context: TransferContext, listener: socket.socket, callbacks: SenderCallbacks) -> None:
        self._context, self._loop = context, context.loop
        sender = KVSender(context.identity, context.pool_pages, self, callbacks, context.on_write, context.state_slots)
        super().__init__(sender, self._loop.call_soon_threadsafe, active_time)
        self._links: dict[str, _Link] = {}
        self._identity: PeerIdentity | None = context.identity  # None while it is disconnected
        self._unauthenticated = 0
        self._watcher = ThreadPoolExecutor(1, "layers")
        # Decode takes a refused or closed connection as proof that every rank is dead, so each rank holds the sockets.
        self._listener_holders = context.ranks.open_channels(held=listener.fileno())
        listening = asyncio.start_server(self._serve, sock=listener)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        self._loop.call_soon_threadsafe(self._tick)

    def send_layers(self, layers: range, final: Sequence[KVSource], written: Wait | None = None) -> None:
        if written:
            # On a GPU the layer has only been launched, and the engine's thread must go on to launch the next.
            self._watcher.submit(self._send_when_written, written, layers, final)
            return
        now = active_time()
        for source in final:
            self._call_soon(self._sender.send_layers, layers, source, now)

    def disconnect(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close_links(), self._loop).result()

    def reconnect(self, fingerprint: str) -> None:
        self._identity = structs.replace(self._context.identity, fingerprint=fingerprint)

    def send(self, peer: str, message: SenderMessage) -> None:
        self._links[peer].send(message)

    def write(self, peer: str, spans: list[LayerCopy]) -> None:
        link = self._links[peer]
        assert link.writer
        link.writing = self._loop.run_in_executor(link.thread, _timed_write, link.writer, spans)
        link.writing.add_done_callback(partial(self._written, peer))

    def _send_when_written(self, written: Wait, layers: range, final: Sequence[KVSource]) -> None:
        written()
        self.send_layers(layers, final)

    def _written(self, peer: str, write: asyncio.Future[float]) -> None:
        link = self._links[peer]
        assert link.writer
        link.writing = None
        try:
            seconds = write.result()
        except TransferError as error:
            log.warning("A KV write to %r failed: %s", peer, error)
            self._sender.write_failed(peer, str(error))
            link.close()
        else:
            self._sender.write_done(peer, active_time(), seconds, link.writer.path)

    async def _close_links(self) -> None:
        self._identity = None
        for link in list(self._links.values()):
            link.close()
            await link.closed.wait()

    def _tick(self) -> None:
        self._sender.tick(active_time())
        self._loop.call_later(PING_SECONDS, self._tick)

    async def _serve(self, reader: asyncio.StreamReader, stream: asyncio.StreamWriter) -> None:
        link = _Link(stream)
        try:
            hello = await self._read_hello(reader)
            if not hmac.compare_digest(hello.token.encode(), self._context.token.encode()):
                link.send(Refused("the pool token is wrong"))
            elif not self._identity:
                if not self._links:  # since any answer says that no WRITE is in flight
                    link.send(Refused("its memory is released", lasting=False))
            elif mismatches := differences(self._identity, hello.identity):
                link.send(Refused("; ".join(mismatches)))
            else:
                await self._accept(hello, reader, link)
        except ProtocolError as error:
            log.warning("Dropped a room connection: %s", error)
        except (OSError, EOFError):
            pass
        finally:
            stream.close()

    async def _read_hello(self, reader: asyncio.StreamReader) -> Hello:
        if self._unauthenticated >= MAX_UNAUTHENTICATED:
            raise ProtocolError(f"{MAX_UNAUTHENTICATED} other connections are not authenticated yet")
        self._unauthenticated += 1
        try:
            async with active_timeout(HELLO_SECONDS):
                return await _hellos.read(reader)
        finally:
            self._unauthenticated -= 1

    async def _accept(self, hello: Hello, reader: asyncio.StreamReader, link: _Link) -> None:
        name, address, identity = hello.name, link.stream.get_extra_info("peername"), self._identity
        # Any answer tells the receiver that its earlier connections have no WRITE in flight.
        async with active_timeout(HELLO_SECONDS):  # after which the receiver has abandoned this one
            while other := self._links.get(name):
                if other.attempt > hello.attempt:
                    return
                other.close()
                await other.closed.wait()
        if not address or reader.at_eof() or link.stream.is_closing() or identity is not self._identity:
            return
        self._links[name], link.attempt = link, hello.attempt
        try:
            context = self._context
            channels = context.ranks.open_channels(held=link.stream.get_extra_info("socket").fileno())
            arguments = context.transport, context.identity.kv_spec, context.pool_pages, channels, address[0], hello
            link.writer = await self._loop.run_in_executor(link.thread, connect, *arguments)
            if not link.closing:
                await self._run_link(hello, reader, link)
            await self._loop.run_in_executor(link.thread, link.writer.close)
        except TransferError as error:
            link.send(Refused(f"the transport cannot reach the decode worker: {error}", lasting=False))
        finally:
            link.thread.shutdown(wait=False)
            del self._links[name]
            link.closed.set()

    async def _run_link(self, hello: Hello, reader: asyncio.StreamReader, link: _Link) -> None:
        assert link.writer
        self._sender.connected(hello.name, hello.pool_pages, link.writer.transport, hello.state_slots)
        link.send(Welcome())
        link.reading = asyncio.create_task(self._read(hello.name, reader, link.stream))
        await asyncio.wait([link.reading])
        self._sender.disconnected(hello.name)
        # The receiver takes an orderly close as proof that nothing more will be written.
        while link.writing:
            await asyncio.wait([link.writing])
        self._sender.forget(hello.name)

    async def _read(self, name: str, reader: asyncio.StreamReader, stream: asyncio.StreamWriter) -> None:
        try:
            while True:
                match await _messages.read(reader):
                    case Join() as join:
                        self._sender.join(name, join, active_time())
                    case Abort(join_id):
                        self._sender.abort(name, join_id)
                await stream.drain()  # so that answers cannot pile up for a receiver that does not read
        except ProtocolError as error:
            log.warning("Dropped the room connection of %r: %s", name, error)
        except (OSError, EOFError):
            pass


def _timed_write(writer: Writer, spans: list[LayerCopy]) -> float:
    began = active_time()
    writer.write(descriptors_of(spans))
    return active_time() - began
