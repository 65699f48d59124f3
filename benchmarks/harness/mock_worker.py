"""A worker without a model: it speaks the pool's protocol, and answers at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web

from baton.config.spec import Role
from baton.protocol.job import Admitted, Event, KVTransferred, Tokens
from baton.protocol.model_card import ModelCard
from baton.protocol.wire import (
    CARD_PATH,
    LINK_PATH,
    STATUS_INTERVAL_SECONDS,
    CloseCall,
    EngineLoad,
    JobDispatch,
    OpenCall,
    RouterMessage,
    WorkerMessage,
    WorkerStatus,
)
from baton.utils.sockets import listen, url_of

FIRST_TOKEN = 1000

_commands: msgspec.msgpack.Decoder[RouterMessage] = msgspec.msgpack.Decoder(RouterMessage)
_dispatches = msgspec.msgpack.Decoder(JobDispatch)


class MockWorker:
    """As decode, it gives each job its first token. The rest are for its owner to `send` on the newest link."""

    url: str
    link: web.WebSocketResponse

    def __init__(self, role: Role, card: ModelCard) -> None:
        self.calls: dict[int, JobDispatch] = {}
        self._card = card
        self.status = WorkerStatus(
            id=role,
            role=role,
            revision="",
            ready=True,
            load=EngineLoad(),
            fingerprint=card.fingerprint,
            card_digest=card.digest(),
            context_tokens=card.context_tokens,
            bootstrap_port=1,
            page_size=16,
            max_requests=256,
            batch_tokens=8192,
        )

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator["MockWorker"]:
        app = web.Application()
        app.add_routes([web.get(LINK_PATH, self._serve_link), web.get(CARD_PATH, self._serve_card)])
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        await runner.setup()
        try:
            listener = listen("127.0.0.1", 0)
            self.url = url_of(listener)
            await web.SockSite(runner, listener).start()
            yield self
        finally:
            await runner.cleanup()

    async def send(self, message: WorkerMessage) -> None:
        await self.link.send_bytes(msgspec.msgpack.encode(message))

    async def _serve_card(self, request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._card))

    async def _serve_link(self, request: web.Request) -> web.WebSocketResponse:
        link = self.link = web.WebSocketResponse()
        await link.prepare(request)
        reporting = asyncio.create_task(self._report(link))
        try:
            async for message in link:
                if isinstance(command := _commands.decode(message.data), OpenCall):
                    dispatch = self.calls[command.call] = _dispatches.decode(command.dispatch)
                    await self.send([(command.call, event) for event in self._opening(dispatch)])
                elif isinstance(command, CloseCall):
                    del self.calls[command.call]
        finally:
            reporting.cancel()
        return link

    def _opening(self, dispatch: JobDispatch) -> list[Event]:
        handover = [] if dispatch.bootstrap_room is None else [KVTransferred("nothing", 0, 0)]
        return [*handover] if self.status.role == "prefill" else [Admitted(0), *handover, Tokens([FIRST_TOKEN])]

    async def _report(self, link: web.WebSocketResponse) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await link.send_bytes(msgspec.msgpack.encode(self.status))
                await asyncio.sleep(STATUS_INTERVAL_SECONDS)
