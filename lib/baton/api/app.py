"""The routes that every Baton server has."""

from functools import cache

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp

from baton.api.access import ApiKeys, Guard, PoolToken
from baton.api.anthropic.routes import ANTHROPIC_ENDPOINTS
from baton.api.backend import Backend
from baton.api.endpoint import routes_of
from baton.api.errors import handle_error
from baton.api.openai.routes import OPENAI_ENDPOINTS
from baton.api.openapi import describe
from baton.api.request_ids import with_request_ids
from baton.api.responses.routes import RESPONSES_ENDPOINTS
from baton.api.session_store import MemorySessions
from baton.api.sglang.routes import SGLANG_ENDPOINTS
from baton.api.tokenizer_routes import TOKENIZER_ENDPOINTS
from baton.core.errors import RequestError

ENDPOINTS = [*OPENAI_ENDPOINTS, *RESPONSES_ENDPOINTS, *ANTHROPIC_ENDPOINTS, *SGLANG_ENDPOINTS, *TOKENIZER_ENDPOINTS]


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        return with_request_ids(super().build_middleware_stack())  # outside all, so that a 500 has its id too


def create_app(
    backend: Backend, registry: CollectorRegistry, token: str | None = None, keys: ApiKeys | None = None
) -> FastAPI:
    """Every route outside OPEN_PATHS, even one added later, demands the pool token if there is one, else a key."""
    app = _App(openapi_url=None, redirect_slashes=False)
    app.state.sessions = MemorySessions()
    app.router.routes += routes_of(ENDPOINTS, backend)  # first, as routes are tried in order
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_error)
    if token is not None:
        app.add_middleware(Guard, gate=PoolToken(token))
    elif keys and keys.required:
        app.add_middleware(Guard, gate=keys)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "alive"})

    @app.get("/ready")
    async def ready() -> Response:
        if not backend.ready():
            raise RequestError("unavailable", "The server cannot serve a request now.")
        return JSONResponse({"status": "ready"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    document = cache(lambda: JSONResponse(describe(app, ENDPOINTS)))  # on first use, when every route has been added

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return document()

    return app
