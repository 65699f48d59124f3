"""What a role adds to the engine process, and what it is given to do that with."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from baton.config.settings import WorkerSettings
from baton.engine.loop import Engine, Observer
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed
from baton.protocol.wire import Dispatch
from baton.transfer.messages import PeerIdentity
from baton.transfer.sender import Wrote
from baton.transfer.transports.base import Transport
from baton.worker.ranks.leader import RankLeader


class Seat(Protocol):
    """A worker's end of the room protocol. Both are run on its loop, while the worker has no room."""

    async def leave(self) -> None:
        """Hang up on every peer, and take no other."""

    async def rejoin(self, identity: PeerIdentity) -> None:
        """With the transport's new endpoint."""


@dataclass(frozen=True)
class TransferContext:
    """What it takes to exchange KV with the other workers of a pool."""

    token: str
    identity: PeerIdentity
    pool_pages: int  # in each layer of the memory that the transport has
    transport: Transport
    loop: asyncio.AbstractEventLoop  # runs on a thread of its own, so that no step delays the room protocol
    ranks: RankLeader = field(default_factory=RankLeader)  # after the first, each with a transport of its own
    seats: list[Seat] = field(default_factory=list)  # the role adds its own
    wrote: Wrote | None = None  # called on that loop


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


class WrappedRole:
    """Either role, with something added by a subclass."""

    def __init__(self, role: Role) -> None:
        self._role = role

    def submit(self, dispatch: Dispatch) -> Sequence:
        return self._role.submit(dispatch)

    def end_choice(self, job_id: str, choice: int) -> None:
        self._role.end_choice(job_id, choice)

    def close(self, job_id: str) -> None:
        self._role.close(job_id)

    def close_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        self._role.close_rooms(rooms, failure, wait_seconds)

    def admitted(self, sequence: Sequence) -> None:
        self._role.admitted(sequence)

    def hooks(self, plan: StepPlan) -> LayerHooks | None:
        return self._role.hooks(plan)


MakeRole = Callable[[Engine, WorkerSettings, TransferContext | None], tuple[Role, int | None]]
"""Gives a role its sockets, and returns it with the port on which it hosts rooms."""
