"""Which requests a draining router still takes, and when it may go."""

import math
import time
from collections import OrderedDict

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.errors import error_response
from baton.core.errors import RequestError

LATECOMER_SECONDS = 5  # a load balancer hears of a drain late
MAX_CONNECTIONS = 32768  # that are remembered


class Door:
    """An answer that began before the drain left its connection open, and the client may send one more request there.

    That one is always served, and its answer ends the connection. Others are taken only for a short while.
    """

    def __init__(self) -> None:
        self._open_requests = 0  # from their headers on, even while they have no job
        self._closes_at = math.inf
        self._kept_alive: OrderedDict[object, None] = OrderedDict()  # clients' addresses, the latest last
        self._last_kept_alive = -math.inf

    def close(self) -> None:
        self._closes_at = time.monotonic() + LATECOMER_SECONDS

    def is_deserted(self) -> bool:
        """Leaving sooner would race the next request of a client that has just had its answer."""
        return not self._open_requests and time.monotonic() > self._last_kept_alive + LATECOMER_SECONDS

    def before(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            client, posts = scope.get("client"), scope.get("method") == "POST"
            if posts and time.monotonic() > self._closes_at and client not in self._kept_alive:
                refusal = RequestError("unavailable", "This router is shutting down.")
                return await error_response(refusal, scope["path"])(scope, receive, send)
            keeps_alive = posts and self._closes_at == math.inf
            self._open_requests += 1
            try:
                if keeps_alive:
                    self._remember(client)
                await app(scope, receive, send)
            finally:
                self._open_requests -= 1
                if keeps_alive:
                    self._last_kept_alive = time.monotonic()

        return guarded

    def _remember(self, client: object) -> None:
        self._kept_alive[client] = None
        self._kept_alive.move_to_end(client)
        if len(self._kept_alive) > MAX_CONNECTIONS:
            self._kept_alive.popitem(last=False)
