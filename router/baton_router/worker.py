"""One worker, as a router knows it: from its status stream, and by the requests that it has sent there."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec

from baton.core.card import ModelCard
from baton.core.errors import BatonError, RequestError
from baton.core.job import Event, Failed
from baton.core.spec import Role
from baton.core.wire import CARD_PATH, GENERATE_PATH, STATUS_PATH, WORKER_PROTOCOL, WorkerStatus

log = logging.getLogger(__name__)

SILENT_SECONDS = 10  # then a worker counts as lost, though its connections are open

_NETWORK_ERRORS = (aiohttp.ClientError, OSError, msgspec.DecodeError)
_statuses = msgspec.json.Decoder(WorkerStatus)
_events: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


class Worker:
    def __init__(self, url: str, role: Role, http: aiohttp.ClientSession) -> None:
        self.url = url
        self.role: Role = role
        self.http = http
        self.status: WorkerStatus | None = None  # None while there is no status stream
        self.address = ""  # that the stream reached: a peer must come back to this very machine for proof of death
        self.listed = True
        self.last_chosen = 0
        self.calls: set[Call] = set()
        self._complaint = ""

    @property
    def ready(self) -> bool:
        return self.listed and self.status is not None and self.status.ready

    @property
    def name(self) -> str:
        return self.status.id if self.status else self.url

    async def watch(
        self, prepare: Callable[["Worker", WorkerStatus], Awaitable[None]], changed: Callable[[], None]
    ) -> None:
        """Follow one status stream to its end. `prepare` sees each status before it takes effect."""
        try:
            async with self._get(STATUS_PATH) as response:
                self.address = _peer_address(response)
                async for line in response.content:
                    status = self._check(_statuses.decode(line))
                    await prepare(self, status)
                    self.status, self._complaint = status, ""
                    changed()
        except (BatonError, aiohttp.ClientResponseError, msgspec.DecodeError) as error:
            self._complain(str(error))
        except _NETWORK_ERRORS as error:
            log.debug("No status from %s: %r", self.url, error)
            for call in self.calls:
                call.fail(self.lost())
        if self.status:
            log.info("Lost %s", self.name)
        self.status = None
        changed()

    async def card(self) -> ModelCard:
        async with self._get(CARD_PATH) as response:
            return msgspec.json.decode(await response.read(), type=ModelCard)

    def lost(self) -> RequestError:
        return RequestError("worker_lost", f"The {self.role} worker was lost while it served this request.")

    def _get(self, path: str) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        return self.http.get(self.url + path, timeout=timeout)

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
    """One worker's half of a request. It is sent at once, and closing it cancels it."""

    def __init__(self, worker: Worker, dispatch: bytes) -> None:
        self._worker = worker
        self._failure: RequestError | None = None
        self._response = asyncio.ensure_future(worker.http.post(worker.url + GENERATE_PATH, data=dispatch))
        worker.calls.add(self)

    async def events(self) -> AsyncGenerator[Event, None]:
        """It raises RequestError in place of a Failed event, and also when the stream ends: stop at the last event."""
        await asyncio.wait([self._response])
        try:
            if not self._response.cancelled():
                async for line in self._response.result().content:
                    event = _events.decode(line)
                    if isinstance(event, Failed):
                        raise event.error()
                    yield event
        except _NETWORK_ERRORS as error:
            log.debug("The stream from %s broke: %r", self._worker.url, error)
        raise self._failure or self._worker.lost()

    def fail(self, error: RequestError) -> None:
        """Make `events` raise this, from another task."""
        self._failure = self._failure or error
        self._hang_up()

    def close(self) -> None:
        self._worker.calls.discard(self)
        self._hang_up()

    def _hang_up(self) -> None:
        if not self._response.done():
            self._response.cancel()
        elif not self._response.cancelled() and not self._response.exception():
            self._response.result().close()


def _peer_address(response: aiohttp.ClientResponse) -> str:
    transport = response.connection.transport if response.connection else None
    if not transport or not (peer := transport.get_extra_info("peername")):
        raise ConnectionResetError
    return str(peer[0])
