"""A router's view of its pool's stored state, and the places that can store it."""

import asyncio
import fcntl
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from baton.api.http.auth import PoolToken
from baton.config.settings import RouterSettings
from baton.protocol.admin import PoolState
from baton.protocol.pool_state import STATE_PATH, decode, encode, merge, read_state
from baton.utils.clock import active_time
from baton.utils.errors import BatonError, RequestError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 10  # for the store to answer
_REPEAT_SECONDS = 1.0

Listener = Callable[[PoolState], None]


class StateStore(ABC):
    def __init__(self, changed: Listener) -> None:
        self.state = PoolState()  # the latest that is known to have been stored
        self.routes = APIRouter()
        self._changed = changed
        self._news = asyncio.Event()

    def take(self, state: PoolState) -> None:
        if state.version > self.state.version:
            self.state = state
            self._changed(state)
            self._announce()

    async def save(self, proposal: PoolState) -> None:
        """It returns once the proposal, or something that supersedes it, is stored."""
        deadline, sent = active_time() + PATIENCE_SECONDS, False
        while not self._holds(proposal):
            if active_time() > deadline:
                outcome = "It may yet take effect" if sent else "Nothing has changed"
                raise RequestError("unavailable", f"The operator has not stored the change. {outcome}.")
            try:
                sent |= await self.propose(proposal)
            except BatonError as error:
                raise RequestError("unavailable", f"{error}. Nothing has changed.") from None
            if not self._holds(proposal):
                await self._wait_for_news()

    async def wait_until_known(self) -> None:
        """If the store stays silent, the router makes do with the state that its workers have."""
        deadline = active_time() + PATIENCE_SECONDS
        while not self.state.version:
            if active_time() > deadline:
                log.warning("The operator has not sent the pool's state. Only workers that have it can serve")
                return
            await self._wait_for_news()

    @abstractmethod
    async def propose(self, proposal: PoolState) -> bool:
        """Return whether it was sent. The result comes through `take`."""

    async def close(self) -> None:  # noqa: B027
        """The router is draining."""

    def _holds(self, proposal: PoolState) -> bool:
        return merge(self.state, proposal) is self.state

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()

    async def _wait_for_news(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REPEAT_SECONDS):
                await self._news.wait()


class NoStore(StateStore):
    """The state lives only in the pool's routers and workers."""

    async def save(self, proposal: PoolState) -> None:
        pass

    async def wait_until_known(self) -> None:
        pass

    async def propose(self, proposal: PoolState) -> bool:
        return False


class FileStore(StateStore):
    """Several routers may share the file."""

    def __init__(self, changed: Listener, path: Path) -> None:
        super().__init__(changed)
        self._path = path
        self.take(self._merge_into_file(PoolState()))

    async def propose(self, proposal: PoolState) -> bool:
        whole = merge(self.state, proposal)  # in case the file has gone
        self.take(await asyncio.to_thread(self._merge_into_file, whole))
        return True

    def _merge_into_file(self, proposal: PoolState) -> PoolState:
        path = self._path
        try:
            with open(f"{path}.lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (state := merge(stored := read_state(path), proposal)) is not stored:
                    with open(f"{path}.draft", "w") as draft:
                        print(encode(state), file=draft, flush=True)
                        os.fsync(draft)
                    os.replace(draft.name, path)
        except OSError as error:
            raise BatonError(f"Cannot store the pool's state in {path}: {error.strerror}") from None
        return state


class OperatorStore(StateStore):
    """A router has no Kubernetes rights. The operator opens a link to it, and stores what it proposes."""

    def __init__(self, changed: Listener, token: PoolToken) -> None:
        super().__init__(changed)
        self._token = token
        self._links: set[WebSocket] = set()  # one for each replica of the operator
        self._closed = False
        self.routes.add_api_websocket_route(STATE_PATH, self._serve)

    async def propose(self, proposal: PoolState) -> bool:
        sent = False
        for link in list(self._links):
            with suppress(WebSocketDisconnect, RuntimeError):  # it has just closed
                await link.send_text(encode(proposal))
                sent = True
        return sent

    async def close(self) -> None:
        """An open link would count as a request, and hold up the drain."""
        self._closed = True
        for link in list(self._links):
            with suppress(WebSocketDisconnect, RuntimeError):
                await link.close()

    async def _serve(self, link: WebSocket) -> None:
        if self._closed or not self._token.admits(link.headers):
            return await link.close()
        await link.accept()
        self._links.add(link)
        self._announce()
        try:
            with suppress(WebSocketDisconnect, RuntimeError):
                while True:
                    self.take(stored := decode(await link.receive_text(), "The operator's message"))
                    if stored.version < self.state.version:  # the ConfigMap may have been deleted
                        await link.send_text(encode(self.state))
        finally:
            self._links.remove(link)


def open_store(settings: RouterSettings, changed: Listener) -> StateStore:
    if settings.state_from_operator:
        return OperatorStore(changed, PoolToken(settings.required_pool_token()))
    return FileStore(changed, Path(settings.state_file)) if settings.state_file else NoStore(changed)
