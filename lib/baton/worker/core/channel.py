"""The engine process's end of the socket pair to its frontend, and the ways in which that process fails."""

import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from baton.protocol.block_hash import block_key
from baton.protocol.job import Event
from baton.protocol.wire import EngineLoad
from baton.utils.errors import MODEL_REFUSED, BatonError
from baton.utils.framing import frame
from baton.worker.ipc import EngineOutputs, FatalError, Message

log = logging.getLogger(__name__)


class FrontendChannel:
    """Any thread may call `send` and `exit_with`. Only the engine's thread calls the other two."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self._sending = threading.Lock()
        self._cache_events: dict[int, bool] = {}

    def send(self, message: Message) -> None:
        with self._sending:
            self.socket.sendall(frame(message))

    def exit_with(self, error: BatonError) -> NoReturn:
        self.send(FatalError(str(error)))
        os._exit(1)

    def record_cache_event(self, block_hash: bytes, cached: bool) -> None:
        self._cache_events[block_key(block_hash)] = cached

    def send_outputs(self, events: list[tuple[str, Event]], load: EngineLoad, encoded_views: int = 0) -> None:
        self.send(EngineOutputs(events, load, self._cache_events, encoded_views))
        self._cache_events.clear()


@contextmanager
def refusing_model() -> Iterator[None]:
    """Marks an error as the model's fault, which no restart can mend."""
    try:
        yield
    except BatonError as error:
        raise BatonError(f"{MODEL_REFUSED}: {error}") from None


def crash(cause: object) -> NoReturn:
    """After an exception in any thread the page accounting cannot be trusted, and peers can handle a dead worker."""
    log.critical("The engine has failed: %s", cause, exc_info=cause if isinstance(cause, BaseException) else None)
    os._exit(1)
