"""Starts a burst of requests a few at a time, so that the event loop goes on serving its streams in between."""

import asyncio
from collections import deque

from starlette.types import ASGIApp, Receive, Scope, Send

STARTS_PER_ITERATION = 16  # of the event loop. Parsing and tokenising hold it for about half a millisecond each.
_CREDENTIALS = (b"authorization", b"x-api-key")


class BurstLimiter:
    """Senders take turns, by their credentials. It holds one waiting request for each open connection at most."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._started = 0  # in this iteration
        self._waiting: dict[tuple[bytes, ...], deque[asyncio.Future[None]]] = {}  # the next sender first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            if self._started < STARTS_PER_ITERATION:
                self._count_start()
            else:
                sender = tuple(value for name, value in scope["headers"] if name in _CREDENTIALS)
                turn = asyncio.get_running_loop().create_future()
                self._waiting.setdefault(sender, deque()).append(turn)
                await turn
        await self._app(scope, receive, send)

    def _count_start(self) -> None:
        if not self._started:
            asyncio.get_running_loop().call_soon(self._start_more)
        self._started += 1

    def _start_more(self) -> None:
        self._started = 0
        while self._waiting and self._started < STARTS_PER_ITERATION:
            turns = self._waiting.pop(sender := next(iter(self._waiting)))
            if not (turn := turns.popleft()).cancelled():
                turn.set_result(None)
                self._count_start()
            if turns:
                self._waiting[sender] = turns
