"""Graceful shutdown: the readiness probe, which requests a draining router still takes, and when it may exit."""

import math

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.errors import error_response
from baton.api.http.uvicorn_protocol import REUSED_CONNECTION
from baton.utils.clock import active_time
from baton.utils.errors import RequestError

DRAIN_GRACE_SECONDS = 5  # A load balancer learns of a drain only after a delay.


class DrainGate:
    """A draining router takes requests on new connections only during the grace period.

    A keep-alive connection may always bring one more request, whose response then closes the connection.
    """

    def __init__(self) -> None:
        self._open_requests = 0  # counted from their headers, before they have a job
        self._closes_at = math.inf
        self._last_kept_alive = -math.inf
        self._started = False

    def accepts_connections(self, reaches_workers: bool) -> bool:
        """A pod's readiness: true from when the router first reaches its workers until it drains.

        A router that loses its workers stays in its Service, so that requests wait and then get an error with a cause.
        """
        self._started |= reaches_workers
        return self._started and self._closes_at == math.inf

    def close(self) -> None:
        self._closes_at = active_time() + DRAIN_GRACE_SECONDS

    def is_idle(self) -> bool:
        """Exiting sooner would race with the next request on a keep-alive connection."""
        return not self._open_requests and active_time() > self._last_kept_alive + DRAIN_GRACE_SECONDS

    def middleware(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            posts = scope.get("method") == "POST"
            if posts and not scope.get(REUSED_CONNECTION) and active_time() > self._closes_at:
                refusal = RequestError("unavailable", "This router is shutting down.")
                return await error_response(refusal, scope["path"])(scope, receive, send)
            keeps_alive = posts and self._closes_at == math.inf
            self._open_requests += 1
            try:
                await app(scope, receive, send)
            finally:
                self._open_requests -= 1
                if keeps_alive:
                    self._last_kept_alive = active_time()

        return guarded
