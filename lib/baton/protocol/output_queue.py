"""The queue of one request's events that its client has not read yet."""

import asyncio
from collections import deque

from baton.protocol.job import Event

MAX_UNREAD_EVENTS = 2048
MAX_BUFFERED_EVENTS = 16 * MAX_UNREAD_EVENTS  # for a job that must finish before its weights are replaced


class OutputQueue(deque[Event]):
    """A slow client blocks nothing. When its queue fills, its job leaves the worker, and resumes once it is empty."""

    __slots__ = ("_arrival",)

    def __init__(self) -> None:
        self._arrival: asyncio.Future[None] | None = None

    def put(self, event: Event) -> bool:
        """Append the event, and return whether the queue is still below its limit."""
        self.append(event)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
        return len(self) < MAX_UNREAD_EVENTS

    def arrival(self) -> asyncio.Future[None]:
        """Return a future that completes at the next `put`."""
        loop = self._arrival.get_loop() if self._arrival else asyncio.get_running_loop()  # saves a system call
        self._arrival = loop.create_future()
        return self._arrival
