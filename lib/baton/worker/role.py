"""What a role adds to the engine process, and what it is given to do that with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from baton.core.job import Failed
from baton.core.settings import WorkerSettings
from baton.core.wire import Dispatch
from baton.engine.loop import Engine, Observer
from baton.engine.sequence import Sequence
from baton.transfer.messages import Identity
from baton.transfer.transport import Transport


@dataclass(frozen=True)
class Membership:
    """What it takes to exchange KV with the other workers of a pool."""

    token: str
    identity: Identity
    pool_pages: int  # in each layer of the memory that the transport has
    transport: Transport
    loop: asyncio.AbstractEventLoop  # runs on a thread of its own, so that no step delays the room protocol


class Role(Observer, Protocol):
    """Every method is called on the engine's thread."""

    def submit(self, dispatch: Dispatch) -> Sequence:
        """Return the job's leading sequence."""

    def end_choice(self, job_id: str, choice: int) -> None:
        """Go on without this choice, which may have ended already."""

    def close(self, job_id: str) -> None:
        """Forget the job, and cancel it if it has not ended."""

    def close_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        """No job will come for these rooms. Whoever joins one within that time is told why."""


MakeRole = Callable[[Engine, WorkerSettings, Membership | None], tuple[Role, int | None]]
"""Gives a role its sockets, and returns it with the port on which it hosts rooms."""
