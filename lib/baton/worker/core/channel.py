"""The engine process's way to its front."""

import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from baton.protocol.block_hash import block_key
from baton.protocol.job import Event
from baton.protocol.wire import EngineLoad
from baton.utils.errors import BatonError
from baton.utils.framing import frame
from baton.worker.ipc import EngineOutputs, FatalError, Message

log = logging.getLogger(__name__)


class FrontendChannel:
    """Any thread may send."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self.encoded_views: Callable[[], int] = lambda: 0
        self._sending = threading.Lock()
        self._cache: dict[int, bool] = {}

    def send(self, message: Message) -> None:
        with self._sending:
            self.socket.sendall(frame(message))

    def give_up(self, error: BatonError) -> NoReturn:
        self.send(FatalError(str(error)))
        os._exit(1)

    def note_page(self, name: bytes, cached: bool) -> None:
        """Like `report`, on the engine's thread only."""
        self._cache[block_key(name)] = cached

    def report(self, events: list[tuple[str, Event]], load: EngineLoad) -> None:
        self.send(EngineOutputs(events, load, self._cache, self.encoded_views()))
        self._cache.clear()


def crash(cause: object) -> NoReturn:
    """After a fault in any thread, the page accounts cannot be trusted. A death is something that peers can handle."""
    log.critical("The engine has failed: %s", cause, exc_info=cause if isinstance(cause, BaseException) else None)
    os._exit(1)
