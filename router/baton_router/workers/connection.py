"""The link to one worker. What comes over it goes to the dispatcher, which sends its commands back through here."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec
from msgspec.msgpack import encode

from baton.config.spec import Role
from baton.protocol.admin import ADMIN_RPC_PATH, AdminRequest, AdminResult
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import (
    CARD_PATH,
    LINK_PATH,
    MAX_MESSAGE_BYTES,
    SILENT_SECONDS,
    STATUS_INTERVAL_SECONDS,
    WORKER_PROTOCOL,
    CloseCall,
    Dispatch,
    Drained,
    EndChoice,
    Heartbeat,
    OpenCall,
    RequestCacheSnapshot,
    WorkerMessage,
    WorkerStatus,
)
from baton.utils.clock import IdleTimer, active_timeout, peer_idle_timeout
from baton.utils.errors import BatonError, RequestError
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.request import WorkerState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_news: msgspec.msgpack.Decoder[WorkerMessage] = msgspec.msgpack.Decoder(WorkerMessage)

Prepare = Callable[["WorkerConnection", WorkerStatus], Awaitable[None]]


class WorkerConnection:
    def __init__(self, url: str, role: Role, http: aiohttp.ClientSession, dispatcher: Dispatcher) -> None:
        self.url = url
        self.role: Role = role
        self.member: WorkerState | None = None  # None while there is no link
        self.fault: str | None = None  # why it is behind
        self._http = http
        self._dispatcher = dispatcher
        self._complaint = ""

    async def watch(self, prepare: Prepare, changed: Callable[[], None]) -> None:
        """Follow one link to its end. `prepare` sees each status before it takes effect, and `changed` after."""
        try:
            async with active_timeout(SILENT_SECONDS):
                timeout = aiohttp.ClientWSTimeout(ws_receive=None, ws_close=0)
                link = await self._http.ws_connect(
                    self.url + LINK_PATH, timeout=timeout, max_msg_size=MAX_MESSAGE_BYTES
                )
            outbox = _Outbox()
            sending = [asyncio.create_task(work) for work in (outbox.pour_into(link), outbox.send_heartbeats())]
            try:
                async with peer_idle_timeout(SILENT_SECONDS) as silence:
                    await self._listen(link, outbox, silence, prepare, changed)
            finally:
                for task in sending:
                    task.cancel()
                self._lose()
                await link.close()
        except (BatonError, aiohttp.ClientResponseError, msgspec.DecodeError) as error:
            self._complain(str(error))
        except _NETWORK_ERRORS as error:
            log.debug("No link to %s: %r", self.url, error)

    async def card(self) -> ModelCard:
        content, url = bytearray(), self.url + CARD_PATH
        async with peer_idle_timeout(SILENT_SECONDS) as silence, self._http.get(url) as response:
            async for piece in response.content.iter_any():
                content += piece
                silence.reset()
        return msgspec.json.decode(content, type=ModelCard)

    async def errand(self, errand: AdminRequest) -> AdminResult:
        """It may take hours, so it is given up only when the link is."""

        async def post() -> AdminResult:
            async with self._http.post(self.url + ADMIN_RPC_PATH, data=msgspec.json.encode(errand)) as response:
                return msgspec.json.decode(await response.read(), type=AdminResult)

        member, posting = self.member, asyncio.create_task(post())
        try:
            while not posting.done() and member and self.member is member:
                await asyncio.wait([posting], timeout=_POLL_SECONDS)
            with suppress(*_NETWORK_ERRORS, asyncio.InvalidStateError):
                return posting.result()
        finally:
            posting.cancel()
        return AdminResult(refusal="It was lost.", busy=True)

    async def _listen(
        self,
        link: aiohttp.ClientWebSocketResponse,
        outbox: "_Outbox",
        silence: IdleTimer,
        prepare: Prepare,
        changed: Callable[[], None],
    ) -> None:
        address, receive = _peer_address(link), self._dispatcher.receive
        while True:
            silence.reset()
            message = await link.receive()
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            if not self.member:
                _check_protocol(message.data)
            if isinstance(news := _news.decode(message.data), WorkerStatus):
                silence.suspend()  # Loading a tokenizer takes a while, and nothing is read meanwhile.
                await prepare(self, self._check(news))
                self.member, self._complaint = self.member or WorkerState(outbox, address, news), ""
                self._dispatcher.report(self.member, news, time.monotonic())
                if self._dispatcher.registry.index.needs_snapshot(self.member):
                    outbox.send(RequestCacheSnapshot())
                changed()
            elif member := self.member:
                now = member.heard = time.monotonic()
                for call, event in news:
                    receive(member, call, event, now)

    def _lose(self) -> None:
        member, self.member = self.member, None
        if member:
            log.info("Lost %s, which had %d requests", member.status.id, len(member.calls))
            self._dispatcher.lose(member, time.monotonic())

    def _check(self, status: WorkerStatus) -> WorkerStatus:
        if status.role != self.role:
            raise BatonError(f"it is listed as {self.role}, but is a {status.role} worker")
        return status

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("Cannot use the worker at %s: %s", self.url, complaint)
        self._complaint = complaint


class _Outbox:
    """It holds a few commands for each call. A worker that stops reading also falls silent, which ends the link."""

    def __init__(self) -> None:
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()

    def open(self, call: int, dispatch: Dispatch) -> None:
        command = encode(OpenCall(call, msgspec.Raw(encode(dispatch))))
        if len(command) > MAX_MESSAGE_BYTES:  # the worker would end the link, and every other job with it
            raise RequestError("request_too_large", f"The job is larger than {MAX_MESSAGE_BYTES >> 20} MiB.")
        self._unsent.put_nowait(command)

    def send(self, command: CloseCall | EndChoice | RequestCacheSnapshot | Drained | Heartbeat) -> None:
        self._unsent.put_nowait(encode(command))

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(STATUS_INTERVAL_SECONDS)
            self.send(Heartbeat())

    async def pour_into(self, link: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(*_NETWORK_ERRORS):  # the reader finds a broken link for itself
            while True:
                await link.send_bytes(await self._unsent.get())


class _ProtocolHeader(msgspec.Struct):
    """The one field that the first status of a link has in every protocol."""

    protocol: int


def _check_protocol(first_message: bytes) -> None:
    if (protocol := msgspec.msgpack.decode(first_message, type=_ProtocolHeader).protocol) != WORKER_PROTOCOL:
        raise BatonError(
            f"it speaks protocol {protocol}, and this router speaks {WORKER_PROTOCOL}. Run one release on both"
        )


def _peer_address(link: aiohttp.ClientWebSocketResponse) -> str:
    if not (peer := link.get_extra_info("peername")):
        raise ConnectionResetError
    return str(peer[0])
