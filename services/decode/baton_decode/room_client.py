"""The sockets and clock around KVReceiver: one long-lived connection to each prefill worker, on the room loop.

The clock is `active_time`, so a pause of the machine neither counts as the host's silence nor shortens a quarantine.
"""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from functools import partial

from msgspec import structs

from baton.protocol.job import Failed, KVTransferred
from baton.transfer.messages import (
    HELLO_SECONDS,
    MAX_MESSAGE_BYTES,
    PING_SECONDS,
    Hello,
    Join,
    PeerIdentity,
    Ping,
    ReceiverMessage,
    Refused,
    SenderMessage,
    Welcome,
)
from baton.transfer.receiver import KVReceiver
from baton.utils.clock import active_time, active_timeout
from baton.utils.framing import FrameReader, ProtocolError, frame
from baton.worker.core.connector import TransferContext
from baton.worker.ranks.writer import disconnect
from baton_decode.rooms import Address, Callbacks

log = logging.getLogger(__name__)

_answers = FrameReader[Welcome | Refused](Welcome | Refused, MAX_MESSAGE_BYTES)
_messages = FrameReader[SenderMessage](SenderMessage, MAX_MESSAGE_BYTES)


class RoomClient:
    """`join` and `abort` may be called from any thread."""

    def __init__(self, membership: TransferContext, callbacks: Callbacks) -> None:
        self._loop = membership.loop
        self._membership = membership
        self._callbacks = callbacks
        self._links: dict[Address, _Link] = {}  # those that are connected, or have rooms
        self._attempts = itertools.count()
        self._hello = Hello(
            name=f"decode-{secrets.token_hex(8)}",
            token=membership.token,
            identity=membership.identity,
            pool_pages=membership.pool_pages,
            endpoint=membership.transport.endpoint(),
            other_endpoints=membership.ranks.endpoints(),
        )
        self._ranks = membership.ranks.open_lines()
        self._nudged: asyncio.Future[None] | None = None
        membership.seats.append(self)
        self._loop.call_soon_threadsafe(self._tick)

    def join(self, address: Address, join: Join) -> None:
        self._loop.call_soon_threadsafe(self._join, address, join)

    def abort(self, address: Address, ticket: int) -> None:
        self._loop.call_soon_threadsafe(self._abort, address, ticket)

    async def leave(self) -> None:
        """Even a connection that is still being made must go: its Hello has the old endpoint."""
        links, self._links = self._links, {}
        for link in links.values():
            await link.hang_up()

    async def rejoin(self, identity: PeerIdentity) -> None:
        endpoint, others = self._membership.transport.endpoint(), self._membership.ranks.endpoints()
        self._hello = structs.replace(self._hello, identity=identity, endpoint=endpoint, other_endpoints=others)

    def _join(self, address: Address, join: Join) -> None:
        if address not in self._links:
            self._links[address] = _Link(address, self._membership, partial(self._next_hello, address), self._callbacks)
        link = self._links[address]
        link.guest.join(join, active_time())
        link.connect_if_needed()

    def _next_hello(self, address: Address) -> Hello:
        # A host keeps one connection for each name, and may have several addresses.
        name = f"{self._hello.name} at {address[0]} port {address[1]}"
        return structs.replace(self._hello, name=name, attempt=next(self._attempts))

    def _abort(self, address: Address, ticket: int) -> None:
        if link := self._links.get(address):
            link.guest.abort(ticket, active_time())

    def _tick(self) -> None:
        rank_is_frozen = self._nudged and not self._nudged.done()
        if self._ranks and not rank_is_frozen:
            self._nudged = self._loop.run_in_executor(None, self._ranks.nudge)
        for address, link in list(self._links.items()):
            if rank_is_frozen:
                link.guest.hold(active_time())
            link.tick()
            if link.unused:
                del self._links[address]
        self._loop.call_later(PING_SECONDS, self._tick)


class _Link:
    def __init__(
        self, address: Address, membership: TransferContext, next_hello: Callable[[], Hello], callbacks: Callbacks
    ) -> None:
        self.guest = KVReceiver(self, membership.transport.retransmits)
        self._disconnect = partial(disconnect, membership.transport, membership.ranks)
        self._address = address
        self._next_hello = next_hello
        self._callbacks = callbacks
        self._connection: asyncio.Task[None] | None = None
        self._stream: asyncio.StreamWriter | None = None

    @property
    def unused(self) -> bool:
        return not self._connection and not len(self.guest)

    def connect_if_needed(self) -> None:
        if not self._connection and self.guest.needs_connection:
            self._connection = asyncio.create_task(self._connect())
            self._connection.add_done_callback(self._connection_ended)

    async def hang_up(self) -> None:
        if connection := self._connection:
            connection.cancel()
            await asyncio.wait([connection])

    def tick(self) -> None:
        self.guest.tick(active_time())
        self.connect_if_needed()
        # The host ignores it, but a machine that has lost the connection answers with a reset.
        if self._stream and not self._stream.is_closing() and not self._stream.transport.get_write_buffer_size():
            self.send(Ping())

    def send(self, message: ReceiverMessage) -> None:
        if self._stream and not self._stream.is_closing():
            self._stream.write(frame(message))

    def finish(self, ticket: int, outcome: KVTransferred | Failed) -> None:
        self._callbacks.finish(ticket, outcome)

    def quarantine(self, ticket: int) -> None:
        self._callbacks.quarantine(ticket)

    def release(self, ticket: int) -> None:
        self._callbacks.release(ticket)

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
                await self._converse(reader, stream, hello.link)
            else:
                log.warning("The prefill worker at %s port %d refused to pair: %s", *self._address, answer.reason)
                self.guest.sender_gone(active_time())
                self.guest.unreachable(answer.reason, answer.lasting)
        except ConnectionRefusedError:
            self.guest.sender_gone(active_time())
            self.guest.unreachable("the connection was refused")
        except EOFError:
            self.guest.unreachable("it hung up")
        except (OSError, ValueError, ProtocolError) as error:
            self.guest.unreachable(str(error) or "it does not answer")
        finally:
            if stream:
                stream.close()

    async def _converse(self, reader: asyncio.StreamReader, stream: asyncio.StreamWriter, link: str) -> None:
        """Silence never ends this: only the open connection can bring a late answer, or the close that is proof."""
        self._stream = stream
        self.guest.connected(active_time())
        try:
            while True:
                message = await _messages.read(reader)
                self.guest.received(message, active_time())
        except (OSError, EOFError, ProtocolError) as error:
            self._stream = None
            self.guest.disconnected()
            # Before any proof is taken, since a proxy or a kernel may still hold bytes of this connection's WRITEs.
            await asyncio.to_thread(self._disconnect, link)
            # A reset may come from the network, with the host alive. The next connection will tell.
            if isinstance(error, EOFError):
                self.guest.sender_gone(active_time())
