"""The routes that every Baton server has."""

import hmac

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.backend import Backend
from baton.api.errors import error_response, handle_error
from baton.api.openai_routes import add_openai_routes
from baton.core.errors import RequestError

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})


class _RequireToken:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.strip().encode()  # HTTP trims a header, and a token read from a file often ends a line

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in OPEN_PATHS and not self._authorised(scope):
            refusal = RequestError("unauthorized", "The Authorization header lacks the right Bearer token.")
            await error_response(refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _authorised(self, scope: Scope) -> bool:
        scheme, _, given = Headers(scope=scope).get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), self._token)


def create_app(backend: Backend, registry: CollectorRegistry, token: str | None = None) -> FastAPI:
    """With `token`, every route outside OPEN_PATHS demands it, including those added later."""
    app = FastAPI(title="Baton", openapi_url=None, redirect_slashes=False)
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_error)
    if token is not None:
        app.add_middleware(_RequireToken, token=token)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        if not backend.ready():
            raise RequestError("unavailable", "The server cannot serve a request now.")
        return JSONResponse({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    add_openai_routes(app, backend)
    return app
