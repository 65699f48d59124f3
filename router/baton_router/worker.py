"""One worker, as a router knows it: from the statuses on its link, and by the requests that it has sent there."""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp
import msgspec
from msgspec.msgpack import encode

from baton.core.card import ModelCard
from baton.core.errors import BatonError, RequestError
from baton.core.job import Event, Failed
from baton.core.spec import Role
from baton.core.wire import (
    CARD_PATH,
    LINK_PATH,
    MAX_MESSAGE_BYTES,
    WORKER_PROTOCOL,
    Close,
    Dispatch,
    News,
    Open,
    WorkerStatus,
)

log = logging.getLogger(__name__)

SILENT_SECONDS = 10  # then a worker counts as lost, though its link is open

_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_news: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)
_call_numbers = itertools.count()


class Worker:
    def __init__(self, url: str, role: Role, http: aiohttp.ClientSession) -> None:
        self.url = url
        self.role: Role = role
        self.http = http
        self.status: WorkerStatus | None = None  # None while there is no link
        self.address = ""  # that the link reached: a peer must come back to this very machine for proof of death
        self.listed = True
        self.last_chosen = 0
        self.calls: set[Call] = set()
        self._complaint = ""
        self._running: dict[int, Call] = {}  # the calls that the worker knows of, by number
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()  # two commands for each call

    @property
    def ready(self) -> bool:
        return self.listed and self.status is not None and self.status.ready

    @property
    def name(self) -> str:
        return self.status.id if self.status else self.url

    async def watch(
        self, prepare: Callable[["Worker", WorkerStatus], Awaitable[None]], changed: Callable[[], None]
    ) -> None:
        """Follow one link to its end, which fails its calls. `prepare` sees each status before it takes effect."""
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                timeout = aiohttp.ClientWSTimeout(ws_receive=SILENT_SECONDS, ws_close=0)
                link = await self.http.ws_connect(self.url + LINK_PATH, timeout=timeout, max_msg_size=MAX_MESSAGE_BYTES)
            sending = asyncio.create_task(self._send(link))
            try:
                self.address = _peer_address(link)
                while (message := await link.receive()).type is aiohttp.WSMsgType.BINARY:
                    if isinstance(news := _news.decode(message.data), WorkerStatus):
                        await prepare(self, self._check(news))
                        self.status, self._complaint = news, ""
                        changed()
                    else:
                        self._deliver(news)
            finally:
                sending.cancel()
                self._lose()
                changed()
                await link.close()
        except (BatonError, aiohttp.ClientResponseError, msgspec.DecodeError) as error:
            self._complain(str(error))
        except _NETWORK_ERRORS as error:
            log.debug("No link to %s: %r", self.url, error)

    async def card(self) -> ModelCard:
        timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        async with self.http.get(self.url + CARD_PATH, timeout=timeout) as response:
            return msgspec.json.decode(await response.read(), type=ModelCard)

    def lost(self) -> RequestError:
        return RequestError("worker_lost", f"The {self.role} worker was lost while it served this request.")

    def open(self, call: "Call", dispatch: Dispatch) -> None:
        command = encode(Open(call.number, msgspec.Raw(encode(dispatch))))
        if not self.status:
            call.fail(self.lost())
        elif len(command) > MAX_MESSAGE_BYTES:  # the worker would end the link, and every other job with it
            call.fail(RequestError("request_too_large", f"The job is larger than {MAX_MESSAGE_BYTES >> 20} MiB."))
        else:
            self._running[call.number] = call
            self._unsent.put_nowait(command)

    def close(self, call: "Call") -> None:
        if self._running.pop(call.number, None):
            self._unsent.put_nowait(encode(Close(call.number)))

    async def _send(self, link: aiohttp.ClientWebSocketResponse) -> None:
        with suppress(*_NETWORK_ERRORS):  # `watch` finds a broken link for itself
            while True:
                await link.send_bytes(await self._unsent.get())

    def _deliver(self, events: list[tuple[int, Event]]) -> None:
        for number, event in events:
            if call := self._running.get(number):
                call.put(event)

    def _lose(self) -> None:
        if self.status:
            log.info("Lost %s", self.name)
        self.status = None
        for call in list(self._running.values()):
            call.fail(self.lost())
        self._unsent = asyncio.Queue()

    def _check(self, status: WorkerStatus) -> WorkerStatus:
        if status.protocol != WORKER_PROTOCOL:
            raise BatonError(f"it speaks protocol {status.protocol}, and this router speaks {WORKER_PROTOCOL}")
        if status.role != self.role:
            raise BatonError(f"it is listed as {self.role}, but is a {status.role} worker")
        return status

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("Cannot use the worker at %s: %s", self.url, complaint)
        self._complaint = complaint


class Call:
    """One worker's half of a request. It is sent at once, and closing it cancels it.

    The link never waits for a slow client, whose events pile up here: one answer at most. The job counts against the
    worker's limit until it is closed, which bounds the number of such piles.
    """

    def __init__(self, worker: Worker, dispatch: Dispatch) -> None:
        self.number = next(_call_numbers)
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._unread: deque[Event] = deque()
        self._arrival: asyncio.Future[None] | None = None
        worker.open(self, dispatch)
        worker.calls.add(self)

    async def next_event(self) -> Event:
        """It raises RequestError in place of a Failed event. After the last event it would wait for ever."""
        if not self._unread:
            self._arrival = self._loop.create_future()
            await self._arrival
        event = self._unread.popleft()
        if isinstance(event, Failed):
            raise event.error()
        return event

    def put(self, event: Event) -> None:
        self._unread.append(event)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def fail(self, error: RequestError) -> None:
        """Cancel the job, and make `next_event` raise this after what has already come."""
        self._worker.close(self)
        self.put(Failed.of(error))

    def close(self) -> None:
        self._worker.calls.discard(self)
        self._worker.close(self)


def _peer_address(link: aiohttp.ClientWebSocketResponse) -> str:
    if not (peer := link.get_extra_info("peername")):
        raise ConnectionResetError
    return str(peer[0])
