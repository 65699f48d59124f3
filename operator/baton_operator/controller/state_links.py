"""The operator's WebSockets to a pool's routers. It stores the state that they propose, and broadcasts the result."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress

import aiohttp
from urllib3.exceptions import HTTPError

from baton.protocol.admin import PoolState
from baton.protocol.pool_state import MAX_STATE_BYTES, STATE_PATH, decode, encode
from baton.utils.errors import BatonError
from baton_operator.controller.kube_client import ApiError
from baton_operator.resources.objects import PoolKey

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 20
_FAILURES_TO_REPORT = 5

StoreProposal = Callable[[PoolState], PoolState]
"""Merges a proposal into what is stored, and returns the result. It blocks."""


class RouterStateConnections:
    def __init__(self, key: PoolKey, http: aiohttp.ClientSession) -> None:
        self.error: str | None = None  # why connecting fails, while no router is connected
        self._key, self._http = key, http
        self._latest = PoolState()  # the last state that was broadcast
        self._tasks: dict[str, asyncio.Task[None]] = {}  # by URL
        self._links: set[aiohttp.ClientWebSocketResponse] = set()
        self._failures: Counter[str] = Counter()  # in a row, by URL
        self._store: StoreProposal

    def set_routers(self, urls: Collection[str], token: str, store: StoreProposal) -> None:
        """Connect to these routers and no others."""
        self._store = store  # which follows the pool's spec
        for url in self._tasks.keys() - urls:
            self._tasks.pop(url).cancel()
            del self._failures[url]
        for url in urls:
            if url not in self._tasks or self._tasks[url].done():
                self._tasks[url] = asyncio.create_task(self._connect(url, token))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _connect(self, url: str, token: str) -> None:
        headers = {"Authorization": f"Bearer {token}"}
        try:
            async with self._http.ws_connect(
                url + STATE_PATH, headers=headers, heartbeat=_HEARTBEAT_SECONDS, max_msg_size=MAX_STATE_BYTES
            ) as link:
                try:
                    await self._serve(link, url)
                finally:
                    self._links.discard(link)
        except aiohttp.WSServerHandshakeError as error:
            self._fail(url, f"it answers {error.status}")
        except (aiohttp.ClientError, OSError, ValueError):
            self._fail(url, "it cannot be reached")
        except (ApiError, HTTPError, BatonError) as error:
            log.warning("%s: its state was not stored: %s", self._key, error)
            self._fail(url, str(error))

    async def _serve(self, link: aiohttp.ClientWebSocketResponse, url: str) -> None:
        # Read the ConfigMap again. A router that got a stale state would let workers serve older weights.
        await link.send_str(encode(await asyncio.to_thread(self._store, PoolState())))
        self._links.add(link)
        self.error, self._failures[url] = None, 0
        if self._latest.version:  # which may have been stored meanwhile
            await link.send_str(encode(self._latest))
        async for message in link:
            if message.type is not aiohttp.WSMsgType.TEXT:
                return
            await self.broadcast(await asyncio.to_thread(self._store, decode(message.data, "A router's proposal")))

    async def broadcast(self, state: PoolState) -> None:
        self._latest = state
        for link in list(self._links):
            with suppress(aiohttp.ClientError, OSError):  # The link's reader handles a broken link.
                await link.send_str(encode(state))

    def _fail(self, url: str, reason: str) -> None:
        self._failures[url] += 1
        if self._failures[url] >= _FAILURES_TO_REPORT and not self._links:
            self.error = reason
