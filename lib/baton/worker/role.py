"""What a role adds to the engine process, and what it is given to do that with."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar, Protocol

from baton.core.settings import WorkerSettings
from baton.core.wire import Dispatch
from baton.engine.loop import Engine, Observer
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

    receives_kv: ClassVar[bool]
    bootstrap_port: int | None

    def __init__(self, engine: Engine, settings: WorkerSettings, membership: Membership | None) -> None: ...

    def submit(self, dispatch: Dispatch) -> None: ...

    def close(self, job_id: str) -> None:
        """Forget the job, and cancel it if it has not ended."""
