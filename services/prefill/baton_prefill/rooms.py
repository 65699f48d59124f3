"""What the prefill role and the room protocol ask of each other. Sockets stand behind it, or the simulator does."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from baton.engine.plan import Wait
from baton.protocol.job import Failed, KVTransferred, LogprobEntry
from baton.transfer.sender import Offer


class Pages(NamedTuple):
    key: int  # of the offer
    first: int  # within the prompt
    sources: list[int]


class Rooms(Protocol):
    """As in RoomHost, but from any thread."""

    def offer(self, offer: Offer, wait_seconds: float) -> None: ...

    def withdraw(self, key: int) -> None: ...

    def close(self, rooms: list[int], failure: Failed, wait_seconds: float) -> None: ...

    def score(self, key: int, scores: list[LogprobEntry]) -> None: ...

    def produce(self, layers: range, final: list[Pages], written: Wait | None = None) -> None:
        """It returns at once. The pages hold these layers now, or else when `written` returns."""


class Callbacks(NamedTuple):
    """The effects of RoomHost that concern the engine."""

    start: Callable[[int, int], None]
    finish: Callable[[int, KVTransferred | Failed], None]
    quarantine: Callable[[int], None]
    release: Callable[[int], None]
