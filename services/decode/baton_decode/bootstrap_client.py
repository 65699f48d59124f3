"""The sockets and clock around KVReceiver: one long-lived connection to each prefill worker, on the room loop.

The clock is `active_time`, so a pause of the machine neither counts as the sender's silence nor shortens a quarantine.
"""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from functools import partial

from msgspec import structs

from baton.transfer.messages import (
    HELLO_SECONDS,
    MAX_MESSAGE_BYTES,
    PING_SECONDS,
    Hello,
    Join,
    Ping,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
)
from baton.transfer.receiver import KVReceiver, ReceiverCallbacks
from baton.utils.clock import active_time, active_timeout
from baton.utils.framing import FrameReader, ProtocolError, frame
from baton.worker.core.connector import TransferContext
from baton.worker.tensor_parallel.writer import disconnect
from baton_decode.connector import Address

log = logging.getLogger(__name__)

_answers = FrameReader[Welcome | Refused](Welcome | Refused, MAX_MESSAGE_BYTES)
_messages = FrameReader[SenderMessage](SenderMessage, MAX_MESSAGE_BYTES)


class BootstrapClient:
    """The engine's thread calls the public methods."""

    def __init__(self, context: TransferContext, callbacks: ReceiverCallbacks) -> None:
        self._loop = context.loop
        self._context = context
        self._callbacks = callbacks
        self._links: dict[Address, _Link] = {}  # those that are connected, or have rooms
        self._attempts = itertools.count()
        self._hello = Hello(
            name=f"decode-{secrets.token_hex(8)}",
            token=context.token,
            identity=context.identity,
            pool_pages=context.pool_pages,
            state_slots=context.state_slots,
            endpoint=context.transport.endpoint(),
            other_endpoints=context.ranks.endpoints(),
        )
        self._ranks = context.ranks.open_channels()
        self._rank_probe: asyncio.Future[None] | None = None
        self._loop.call_soon_threadsafe(self._tick)

    def join(self, address: Address, join: Join) -> None:
        self._loop.call_soon_threadsafe(self._join, address, join)

    def abort(self, address: Address, join_id: int) -> None:
        self._loop.call_soon_threadsafe(self._abort, address, join_id)

    def disconnect(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close_links(), self._loop).result()

    def reconnect(self, fingerprint: str) -> None:
        identity = structs.replace(self._hello.identity, fingerprint=fingerprint)
        endpoint, others = self._context.transport.endpoint(), self._context.ranks.endpoints()
        self._hello = structs.replace(self._hello, identity=identity, endpoint=endpoint, other_endpoints=others)

    async def _close_links(self) -> None:
        """Even a connection that is still being made must go, since its Hello has the old endpoint."""
        links, self._links = self._links, {}
        for link in links.values():
            await link.close()

    def _join(self, address: Address, join: Join) -> None:
        if address not in self._links:
            self._links[address] = _Link(address, self._context, partial(self._next_hello, address), self._callbacks)
        link = self._links[address]
        link.receiver.join(join, active_time())
        link.connect_if_needed()

    def _next_hello(self, address: Address) -> Hello:
        # A sender keeps one connection for each name, and may have several addresses.
        name = f"{self._hello.name} at {address[0]} port {address[1]}"
        return structs.replace(self._hello, name=name, attempt=next(self._attempts))

    def _abort(self, address: Address, join_id: int) -> None:
        if link := self._links.get(address):
            link.receiver.abort(join_id, active_time())

    def _tick(self) -> None:
        rank_is_frozen = self._rank_probe and not self._rank_probe.done()
        if self._ranks and not rank_is_frozen:
            self._rank_probe = self._loop.run_in_executor(None, self._ranks.ping)
        for address, link in list(self._links.items()):
            if rank_is_frozen:
                link.receiver.extend_settling(active_time())
            link.tick()
            if link.unused:
                del self._links[address]
        self._loop.call_later(PING_SECONDS, self._tick)


class _Link:
    def __init__(
        self, address: Address, context: TransferContext, next_hello: Callable[[], Hello], callbacks: ReceiverCallbacks
    ) -> None:
        self.receiver = KVReceiver(self.send, callbacks, context.transport.retransmits)
        self._disconnect = partial(disconnect, context.transport, context.ranks)
        self._address = address
        self._next_hello = next_hello
        self._connection: asyncio.Task[None] | None = None
        self._stream: asyncio.StreamWriter | None = None

    @property
    def unused(self) -> bool:
        return not self._connection and not len(self.receiver)

    def connect_if_needed(self) -> None:
        if not self._connection and self.receiver.needs_connection:
            self._connection = asyncio.create_task(self._connect())
            self._connection.add_done_callback(self._connection_ended)

    async def close(self) -> None:
        if connection := self._connection:
            connection.cancel()
            await asyncio.wait([connection])

    def tick(self) -> None:
        self.receiver.tick(active_time())
        self.connect_if_needed()
        # The sender ignores it, but a machine that has lost the connection answers with a reset.
        if self._stream and not self._stream.is_closing() and not self._stream.transport.get_write_buffer_size():
            self.send(Ping())

    def send(self, message: ReceiverMessage) -> None:
        if self._stream and not self._stream.is_closing():
            self._stream.write(frame(message))

    def _connection_ended(self, task: asyncio.Task[None]) -> None:
        self._connection = None
        if not task.cancelled():
            task.result()

    async def _connect(self) -> None:
        stream = None
        try:
            async with active_timeout(HELLO_SECONDS):
                reader, stream = await asyncio.open_connection(*self._address)
                stream.write(frame(hello := self._next_hello()))
                answer = await _answers.read(reader)
            if isinstance(answer, Welcome):
                await self._run_link(reader, stream, hello.link)
            else:
                log.warning("The prefill worker at %s port %d refused to pair: %s", *self._address, answer.reason)
                self.receiver.sender_gone(active_time())
                self.receiver.unreachable(answer.reason, answer.lasting)
        except ConnectionRefusedError:
            self.receiver.sender_gone(active_time())
            self.receiver.unreachable("the connection was refused")
        except EOFError:
            self.receiver.unreachable("it closed the connection")
        except (OSError, ValueError, ProtocolError) as error:
            self.receiver.unreachable(str(error) or "it does not answer")
        finally:
            if stream:
                stream.close()

    async def _run_link(self, reader: asyncio.StreamReader, stream: asyncio.StreamWriter, link: str) -> None:
        """Silence never ends this: only the open connection can bring a late answer, or the close that is proof."""
        self._stream = stream
        self.receiver.connected(active_time())
        try:
            while True:
                message = await _messages.read(reader)
                self.receiver.received(message, active_time())
        except (OSError, EOFError, ProtocolError) as error:
            self._stream = None
            self.receiver.disconnected()
            # Before any proof is taken, since a proxy or a kernel may still hold bytes of this connection's WRITEs.
            await asyncio.to_thread(self._disconnect, link)
            # A reset may come from the network, with the sender alive. The next connection will tell.
            if isinstance(error, EOFError):
                self.receiver.sender_gone(active_time())
