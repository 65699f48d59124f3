"""The routes that only a pool's router calls."""

import asyncio
import logging
from contextlib import ExitStack

import msgspec
from fastapi import APIRouter, Request, Response, WebSocket, WebSocketDisconnect

from baton.api.http.streaming import json_response
from baton.protocol import wire
from baton.protocol.admin import ADMIN_RPC_PATH, AdminRequest
from baton.protocol.job import Event, Failed
from baton.utils.clock import active_timeout
from baton.utils.errors import RequestError
from baton.worker.frontend.admin import FrontendAdmin
from baton.worker.frontend.cache_events import CacheSubscription
from baton.worker.frontend.frontend import Frontend

log = logging.getLogger(__name__)

_commands: msgspec.msgpack.Decoder[wire.RouterMessage] = msgspec.msgpack.Decoder(wire.RouterMessage)
_dispatches = msgspec.msgpack.Decoder(wire.JobDispatch)
_admin_requests: msgspec.json.Decoder[AdminRequest] = msgspec.json.Decoder(AdminRequest)


def pool_routes(frontend: Frontend, admin: FrontendAdmin) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.websocket(wire.LINK_PATH)
    async def link(socket: WebSocket) -> None:
        with frontend.engine.cache.subscribe() as cache:
            await _RouterLink(frontend, socket, cache).serve()

    @routes.get(wire.CARD_PATH)
    async def card() -> Response:
        return json_response(frontend.loaded().card)

    @routes.post(ADMIN_RPC_PATH)
    async def admin_rpc(request: Request) -> Response:
        try:
            decoded = _admin_requests.decode(await request.body())
        except msgspec.DecodeError as error:
            raise RequestError("invalid_request", str(error)) from None
        return json_response(await asyncio.shield(admin.do(decoded)))

    return routes


class _RouterLink:
    """The WebSocket of one router, and the jobs that it has open."""

    def __init__(self, frontend: Frontend, socket: WebSocket, cache: CacheSubscription) -> None:
        self._frontend = frontend
        self._cache = cache
        self._socket = socket
        self._calls: dict[int, tuple[str, ExitStack]] = {}  # each with its job's id
        self._unsent: list[tuple[int, Event]] = []  # bounded by the open calls' outputs, if the router stops reading
        self._has_unsent = asyncio.Event()

    async def serve(self) -> None:
        self._frontend.routers[self] = -1
        try:
            await self._socket.accept()
            async with active_timeout(wire.SILENT_ROUTER_SECONDS) as silence, asyncio.TaskGroup() as senders:
                senders.create_task(self._frontend.send_statuses(self._cache, self._send))
                senders.create_task(self._send_events())
                while True:
                    self._handle(_commands.decode(await self._socket.receive_bytes()))
                    silence.reset()
        except* WebSocketDisconnect:
            pass
        except* TimeoutError:
            log.warning("A router has fallen silent, so its %d jobs are cancelled", len(self._calls))
        finally:
            del self._frontend.routers[self]
            for _, call in self._calls.values():
                call.close()

    def _handle(self, command: wire.RouterMessage) -> None:
        match command:
            case wire.OpenCall():
                self._close(command.call)
                self._open(command.call, command.dispatch)
            case wire.CloseCall():
                self._close(command.call)
            case wire.EndChoice() if known := self._calls.get(command.call):
                self._frontend.engine.end_choice(known[0], command.choice)
            case wire.Drained():
                self._frontend.routers[self] = command.generation
            case wire.RequestCacheSnapshot():
                self._cache.restart_with_snapshot()

    def _close(self, number: int) -> None:
        if known := self._calls.pop(number, None):
            known[1].close()

    def _open(self, number: int, encoded: msgspec.Raw) -> None:
        def deliver(event: Event) -> None:
            self._unsent.append((number, event))
            self._has_unsent.set()

        call = ExitStack()
        try:
            dispatch = _dispatches.decode(encoded)
            call.enter_context(self._frontend.submit(dispatch, deliver))
            self._calls[number] = dispatch.job.id, call
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            deliver(Failed("invalid_request", str(error)))
        except RequestError as error:
            deliver(Failed.of(error))

    async def _send_events(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            events, self._unsent = self._unsent, []
            for message in wire.batch_events(events):
                await self._send(message)

    async def _send(self, message: wire.WorkerMessage) -> None:
        await self._socket.send_bytes(msgspec.msgpack.encode(message))
