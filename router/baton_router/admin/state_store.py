"""Persists the pool's state: in a ConfigMap by way of the operator, in a file, or nowhere."""

import asyncio
import fcntl
import logging
import os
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
from baton_router.wakeup import Wakeup

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10  # for the store to answer
_RETRY_SECONDS = 1.0

Listener = Callable[[PoolState], None]


class StateStore:
    """The base class stores nothing, so the state lives only in the pool's routers and workers."""

    persistent = False

    def __init__(self, on_change: Listener) -> None:
        self.state = PoolState()  # the latest that is known to have been stored
        self.routes = APIRouter()
        self._on_change = on_change
        self._wakeup = Wakeup()

    def update(self, state: PoolState) -> None:
        if state.version > self.state.version:
            self.state = state
            self._on_change(state)
            self._wakeup.set()

    async def save(self, proposal: PoolState) -> None:
        """Return once the proposal, or something that supersedes it, is stored."""
        deadline, sent = active_time() + TIMEOUT_SECONDS, False
        while self.persistent and not self._contains(proposal):
            if active_time() > deadline:
                outcome = "It may yet take effect" if sent else "Nothing has changed"
                raise RequestError("unavailable", f"The operator has not stored the change. {outcome}.")
            try:
                sent |= await self.propose(proposal)
            except BatonError as error:
                raise RequestError("unavailable", f"{error}. Nothing has changed.") from None
            if not self._contains(proposal):
                await self._wakeup.sleep(_RETRY_SECONDS)

    async def wait_until_known(self) -> None:
        """If the store stays silent, the router falls back on the state that its workers have."""
        deadline = active_time() + TIMEOUT_SECONDS
        while self.persistent and not self.state.version:
            if active_time() > deadline:
                log.warning("The operator has not sent the pool's state. Only workers that have it can serve")
                return
            await self._wakeup.sleep(_RETRY_SECONDS)

    async def propose(self, proposal: PoolState) -> bool:
        """Return whether it was sent. The result comes through `update`."""
        return False

    async def close(self) -> None:
        """Called when the router starts to drain."""

    def _contains(self, proposal: PoolState) -> bool:
        return merge(self.state, proposal) is self.state


class FileStore(StateStore):
    """Several routers may share the file."""

    persistent = True

    def __init__(self, on_change: Listener, path: Path) -> None:
        super().__init__(on_change)
        self._path = path
        self.update(self._merge_into_file(PoolState()))

    async def propose(self, proposal: PoolState) -> bool:
        whole = merge(self.state, proposal)  # in case the file has gone
        self.update(await asyncio.to_thread(self._merge_into_file, whole))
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
    """A router has no Kubernetes rights. The operator opens a WebSocket to it, and stores what it proposes."""

    persistent = True

    def __init__(self, on_change: Listener, token: PoolToken) -> None:
        super().__init__(on_change)
        self._token = token
        self._sockets: set[WebSocket] = set()  # one for each replica of the operator
        self._closed = False
        self.routes.add_api_websocket_route(STATE_PATH, self._serve)

    async def propose(self, proposal: PoolState) -> bool:
        sent = False
        for socket in list(self._sockets):
            with suppress(WebSocketDisconnect, RuntimeError):  # it has just closed
                await socket.send_text(encode(proposal))
                sent = True
        return sent

    async def close(self) -> None:
        """An open WebSocket would count as a request, and hold up the drain."""
        self._closed = True
        for socket in list(self._sockets):
            with suppress(WebSocketDisconnect, RuntimeError):
                await socket.close()

    async def _serve(self, socket: WebSocket) -> None:
        if self._closed or not self._token.accepts(socket.headers):
            return await socket.close()
        await socket.accept()
        self._sockets.add(socket)
        self._wakeup.set()
        try:
            with suppress(WebSocketDisconnect, RuntimeError):
                while True:
                    self.update(stored := decode(await socket.receive_text(), "The operator's message"))
                    if stored.version < self.state.version:  # the ConfigMap may have been deleted
                        await socket.send_text(encode(self.state))
        finally:
            self._sockets.remove(socket)


def open_store(settings: RouterSettings, on_change: Listener) -> StateStore:
    if settings.state_from_operator:
        return OperatorStore(on_change, PoolToken(settings.required_pool_token()))
    return FileStore(on_change, Path(settings.state_file)) if settings.state_file else StateStore(on_change)
