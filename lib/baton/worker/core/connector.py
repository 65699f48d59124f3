"""The KV connector: all that makes a worker prefill or decode. `services/` has the two implementations."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from baton.config.settings import WorkerSettings
from baton.engine.loop import CallQueue
from baton.engine.plan import LayerHooks, StepPlan
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed
from baton.protocol.wire import JobDispatch
from baton.transfer.messages import PeerIdentity
from baton.transfer.sender import OnWrite
from baton.transfer.transports.base import Transport
from baton.worker.tensor_parallel.leader import RankLeader


class PeerConnections(Protocol):
    """A worker's room connections, which are closed while its memory or weights change."""

    @abstractmethod
    def disconnect(self) -> None:
        """Closes every peer's connection and accepts no new one. No room is open when this is called."""

    @abstractmethod
    def reconnect(self, fingerprint: str) -> None:
        """Accepts peers again, with these weights and the transport's new endpoint."""


class KVConnector(Protocol):
    """The engine's thread calls these: `layer_hooks` for each step, and the others for each job, in this order."""

    rooms: PeerConnections | None  # None outside a pool

    def add_request(self, dispatch: JobDispatch) -> Sequence:
        """Queues the job in the scheduler, and returns its leading sequence."""

    def update_state_after_alloc(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        """The sequence has its pages for the first time, with what the prefix cache and the tiers had of its KV."""

    def layer_hooks(self, plan: StepPlan) -> LayerHooks | None:
        """Returns what the runner calls around each layer of this step, to send the layer's KV."""
        return None

    def request_finished(self, sequence: Sequence, dispatch: JobDispatch) -> None:
        """The job is closed and its sequences have ended. Aborts its transfer, if that is still open."""

    def reject_rooms(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None:
        """No job will come for these rooms. A peer that joins one within that time gets the failure."""
        return None  # Only prefill runs a bootstrap server.


@dataclass(frozen=True)
class TransferContext:
    """What a connector needs to exchange KV with the other workers of a pool."""

    token: str
    identity: PeerIdentity
    pool_pages: int  # in each layer of the memory that the transport has registered
    transport: Transport
    loop: asyncio.AbstractEventLoop  # runs on a thread of its own, so that no step delays the room protocol
    ranks: RankLeader = field(default_factory=RankLeader)  # each further rank has a transport of its own
    on_write: OnWrite | None = None  # called on that loop
    state_slots: int = 0  # in that memory, after the pages


ConnectorFactory = Callable[
    [Scheduler, CallQueue, WorkerSettings, TransferContext | None], tuple[KVConnector, int | None]
]
"""Opens a connector's sockets, and returns it with its bootstrap port. A worker outside a pool has no context."""
