"""The events of one request that its client has yet to read."""

import asyncio
from collections import deque

from baton.protocol.job import Event

MAX_UNREAD_EVENTS = 2048
MAX_BUFFERED_EVENTS = 16 * MAX_UNREAD_EVENTS  # of an answer that must end before its weights go


class OutputQueue(deque[Event]):
    """Nothing waits for a slow client. Its job is taken off the worker instead, and resumed once this is empty."""

    __slots__ = ("_arrival",)

    def __init__(self) -> None:
        self._arrival: asyncio.Future[None] | None = None

    def put(self, event: Event) -> bool:
        """Return whether there is room for more."""
        self.append(event)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
        return len(self) < MAX_UNREAD_EVENTS

    def arrival(self) -> asyncio.Future[None]:
        """Done at the next `put`."""
        loop = self._arrival.get_loop() if self._arrival else asyncio.get_running_loop()  # which is a system call
        self._arrival = loop.create_future()
        return self._arrival
