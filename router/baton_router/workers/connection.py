"""The WebSocket to one worker. It passes the worker's messages to the dispatcher, and commands back."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import ClientWebSocketResponse as WebSocket
from msgspec import json, msgpack

from baton.config.spec import Role
from baton.protocol import wire
from baton.protocol.admin import ADMIN_RPC_PATH, AdminRequest, AdminResult
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import MAX_MESSAGE_BYTES, SILENT_SECONDS, WORKER_PROTOCOL, WorkerStatus
from baton.utils.clock import active_timeout
from baton.utils.errors import BatonError, RequestError
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.workers.state import WorkerState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_SOCKET_TIMEOUT = aiohttp.ClientWSTimeout(ws_receive=None, ws_close=0)
_decoder: msgpack.Decoder[wire.WorkerMessage] = msgpack.Decoder(wire.WorkerMessage)

BeforeStatus = Callable[["WorkerConnection", WorkerStatus], Awaitable[None]]


class WorkerConnection:
    def __init__(self, url: str, role: Role, http: aiohttp.ClientSession, dispatcher: Dispatcher) -> None:
        self.url = url
        self.role: Role = role
        self.worker: WorkerState | None = None  # None while disconnected
        self.admin_error: str | None = None  # why the worker last failed to apply the admin state
        self._http, self._dispatcher = http, dispatcher
        self._last_warning = ""

    async def run(self, before_status: BeforeStatus, after_status: Callable[[], None]) -> None:
        """Connect, and return when the connection has ended. The callbacks run around each status update."""
        try:
            async with active_timeout(SILENT_SECONDS):
                url = self.url + wire.LINK_PATH
                socket = await self._http.ws_connect(url, timeout=_SOCKET_TIMEOUT, max_msg_size=MAX_MESSAGE_BYTES)
            sender = _Sender(socket)
            try:
                await self._receive(socket, sender, before_status, after_status)
            finally:
                sender.close()
                worker, self.worker = self.worker, None
                if worker:
                    log.info("Lost %s, which had %d requests", worker.status.id, len(worker.calls))
                    self._dispatcher.on_disconnect(worker, time.monotonic())
                await socket.close()
        except (BatonError, aiohttp.ClientResponseError, msgspec.DecodeError) as error:
            if str(error) != self._last_warning:
                log.warning("Cannot use the worker at %s: %s", self.url, error)
            self._last_warning = str(error)
        except _NETWORK_ERRORS as error:
            log.debug("No connection to %s: %r", self.url, error)

    async def fetch_card(self) -> ModelCard:
        content = bytearray()
        async with active_timeout(SILENT_SECONDS) as idle, self._http.get(self.url + wire.CARD_PATH) as response:
            async for piece in response.content.iter_any():
                content += piece
                idle.reset()
        return json.decode(content, type=ModelCard)

    async def call_admin(self, request: AdminRequest) -> AdminResult:
        """An admin RPC may take hours, so it has no time-out. It fails if the worker's WebSocket ends."""

        async def post() -> AdminResult:
            async with self._http.post(self.url + ADMIN_RPC_PATH, data=json.encode(request)) as response:
                return json.decode(await response.read(), type=AdminResult)

        worker, posting = self.worker, asyncio.create_task(post())
        try:
            while not posting.done() and worker and self.worker is worker:
                await asyncio.wait([posting], timeout=_POLL_SECONDS)
            with suppress(*_NETWORK_ERRORS, asyncio.InvalidStateError):
                return posting.result()
        finally:
            posting.cancel()
        return AdminResult(refusal="It was lost.", busy=True)

    async def _receive(
        self, socket: WebSocket, sender: "_Sender", before_status: BeforeStatus, after_status: Callable[[], None]
    ) -> None:
        if not (peer := socket.get_extra_info("peername")):
            raise ConnectionResetError
        on_event = self._dispatcher.on_event
        async with active_timeout(SILENT_SECONDS) as idle:
            while (frame := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                if not self.worker:
                    _check_protocol(frame.data)
                if isinstance(message := _decoder.decode(frame.data), WorkerStatus):
                    if message.role != self.role:
                        raise BatonError(f"it is listed as {self.role}, but is a {message.role} worker")
                    idle.suspend()  # Loading a tokenizer takes a while, and nothing is read meanwhile.
                    await before_status(self, message)
                    self.worker, self._last_warning = self.worker or WorkerState(sender, str(peer[0]), message), ""
                    self._dispatcher.on_status(self.worker, message, time.monotonic())
                    if self._dispatcher.registry.prefix_index.needs_snapshot(self.worker):
                        sender.send(wire.RequestCacheSnapshot())
                    after_status()
                elif worker := self.worker:
                    now = worker.last_message_at = time.monotonic()
                    for call, event in message:
                        on_event(worker, call, event, now)
                idle.reset()


class _Sender:
    """Its queue needs no bound: a call has few commands, and a worker that stops reading soon counts as lost."""

    def __init__(self, socket: WebSocket) -> None:
        self._unsent: deque[bytes] = deque()
        self._loop = asyncio.get_running_loop()
        self._queued: asyncio.Future[None] = self._loop.create_future()
        self._tasks = asyncio.create_task(self._write(socket)), asyncio.create_task(self._send_heartbeats())

    def open(self, call: int, dispatch: wire.JobDispatch) -> None:
        command = msgpack.encode(wire.OpenCall(call, msgspec.Raw(msgpack.encode(dispatch))))
        if len(command) > MAX_MESSAGE_BYTES:  # The worker would close the connection, and so end every other job.
            raise RequestError("request_too_large", f"The job is larger than {MAX_MESSAGE_BYTES >> 20} MiB.")
        self._put(command)

    def send(self, command: wire.RouterMessage) -> None:
        self._put(msgpack.encode(command))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _put(self, message: bytes) -> None:
        self._unsent.append(message)
        if not self._queued.done():
            self._queued.set_result(None)

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(wire.STATUS_INTERVAL_SECONDS)
            self.send(wire.Heartbeat())

    async def _write(self, socket: WebSocket) -> None:
        with suppress(*_NETWORK_ERRORS):  # The receiving side notices a broken connection by itself.
            while True:
                await self._queued
                while self._unsent:
                    await socket.send_bytes(self._unsent.popleft())
                self._queued = self._loop.create_future()


class _ProtocolHeader(msgspec.Struct):
    """The one field that a connection's first status has in every protocol version."""

    protocol: int


def _check_protocol(first_message: bytes) -> None:
    if (theirs := msgpack.decode(first_message, type=_ProtocolHeader).protocol) != (ours := WORKER_PROTOCOL):
        raise BatonError(f"it speaks protocol {theirs}, and this router speaks {ours}. Run one release on both")
