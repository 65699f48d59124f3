"""What the decode role and the room protocol ask of each other. Sockets stand behind it, or the simulator does."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.protocol.job import Failed, KVTransferred
from baton.transfer.messages import Join

Address = tuple[str, int]


class Rooms(Protocol):
    """As in RoomGuest, but for any host, and from any thread."""

    def join(self, address: Address, join: Join) -> None: ...

    def abort(self, address: Address, ticket: int) -> None: ...


class Callbacks(NamedTuple):
    """The effects of RoomGuest that concern the engine."""

    finish: Callable[[int, KVTransferred | Failed], None]
    quarantine: Callable[[int], None]
    release: Callable[[int], None]
