"""The routes that every Baton server has."""

from functools import cache

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp

from baton.api.access import Access
from baton.api.admin.administrator import Administrator
from baton.api.admin.routes import admin_endpoints
from baton.api.anthropic.routes import ANTHROPIC_ENDPOINTS
from baton.api.backend import Backend
from baton.api.endpoint import routes_of
from baton.api.errors import handle_error
from baton.api.meter import Meter
from baton.api.openai.routes import OPENAI_ENDPOINTS
from baton.api.openapi import describe
from baton.api.request_ids import with_request_ids
from baton.api.responses.routes import RESPONSES_ENDPOINTS
from baton.api.retrieval.embeddings import EMBEDDING_ENDPOINTS
from baton.api.retrieval.rerank import RERANK_ENDPOINTS
from baton.api.session_store import MemorySessions
from baton.api.sglang.routes import SGLANG_ENDPOINTS
from baton.api.tokenizer_routes import TOKENIZER_ENDPOINTS
from baton.core.errors import RequestError
from baton.core.settings import ApiSettings

ENDPOINTS = [
    *OPENAI_ENDPOINTS,
    *RESPONSES_ENDPOINTS,
    *ANTHROPIC_ENDPOINTS,
    *SGLANG_ENDPOINTS,
    *TOKENIZER_ENDPOINTS,
    *EMBEDDING_ENDPOINTS,
    *RERANK_ENDPOINTS,
]


class _App(FastAPI):
    access: Access
    meter: Meter | None

    def build_middleware_stack(self) -> ASGIApp:
        """Ids are outermost, so that a 500 has one too. A browser's preflight carries no key, so CORS is next."""
        app = self.access.guard(super().build_middleware_stack())
        if origins := self.state.settings.allowed_origins:
            app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["*"], allow_private_network=True)
        return with_request_ids(app, self.meter, {each.path for each in ENDPOINTS})


def create_app(
    backend: Backend,
    registry: CollectorRegistry,
    settings: ApiSettings,
    access: Access,
    administrator: Administrator | None = None,
    meter: Meter | None = None,
) -> FastAPI:
    """`access` guards every route and middleware, even one that is added later."""
    # FastAPI would otherwise look for OpenTelemetry's providers on every request.
    app = _App(openapi_url=None, redirect_slashes=False, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.access, app.meter, app.state.settings = access, meter, settings
    if meter:
        registry.register(meter)
    app.state.sessions = MemorySessions()
    endpoints = ENDPOINTS + (admin_endpoints(administrator) if administrator else [])
    app.router.routes += routes_of(endpoints, backend)  # first, as routes are tried in order
    for kind in (RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, handle_error)

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "alive"})

    @app.head("/ready", include_in_schema=False)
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
