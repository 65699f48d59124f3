"""A prefill worker's response to a request that SGLang's router has posted to prefill and decode at once."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton.api.errors import error_body
from baton.api.http.streaming import cancel_on_disconnect
from baton.protocol.job import Event, Failed, KVTransferred
from baton.protocol.wire import JobDispatch
from baton.telemetry.request_context import current_context
from baton.utils.errors import RequestError
from baton.worker.frontend.frontend import Frontend


class PrefillResponse(Response):
    """Offers its rooms for as long as the connection lasts. Its body says only how that went.

    The status line goes at once. The router waits for both workers' lines before it passes on decode's refusal, and
    then disconnects here, which withdraws the offers.
    """

    def __init__(
        self, frontend: Frontend, dispatches: list[JobDispatch], failed: Callable[[RequestError], None]
    ) -> None:
        self._frontend = frontend
        self._dispatches = [each for each in dispatches if each.bootstrap_room is not None]
        self._failed = failed
        self._outcomes: asyncio.Queue[KVTransferred | Failed] = asyncio.Queue()  # one for each room

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, context = False, current_context()
        try:
            with ExitStack() as offers:
                for dispatch in self._dispatches:
                    dispatch.job.label = context.label
                    offers.enter_context(self._frontend.submit(dispatch, self._deliver))
                headers, started = [(b"content-type", b"application/json")], True
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                body = encode({"kv_bytes": await cancel_on_disconnect(receive, self._transferred_bytes())})
        except RequestError as error:
            self._failed(error)
            if not started:
                raise
            context.outcome, body = error.code, encode(error_body(error))
        await send({"type": "http.response.body", "body": body})

    def _deliver(self, event: Event) -> None:
        if isinstance(event, (KVTransferred, Failed)):
            self._outcomes.put_nowait(event)

    async def _transferred_bytes(self) -> int:
        moved = 0
        for _ in self._dispatches:
            if isinstance(outcome := await self._outcomes.get(), Failed):
                raise outcome.error()
            moved += outcome.bytes
        return moved
