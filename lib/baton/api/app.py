"""The routes that every Baton server has."""

from functools import cache

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp

from baton.api.admin.coordinator import AdminCoordinator
from baton.api.admin.routes import admin_endpoints
from baton.api.anthropic.routes import ANTHROPIC_ENDPOINTS
from baton.api.backend import Backend
from baton.api.errors import handle_error
from baton.api.http.auth import Authenticator
from baton.api.http.endpoint import build_routes
from baton.api.http.openapi import describe
from baton.api.http.request_ids import with_request_ids
from baton.api.openai.routes import OPENAI_ENDPOINTS
from baton.api.openai.tokenize import TOKENIZER_ENDPOINTS
from baton.api.pooling.embeddings import EMBEDDING_ENDPOINTS
from baton.api.pooling.rerank import RERANK_ENDPOINTS
from baton.api.responses.routes import RESPONSES_ENDPOINTS
from baton.api.sglang.routes import SGLANG_ENDPOINTS
from baton.api.sglang.session_store import MemorySessionStore
from baton.config.settings import ApiSettings
from baton.telemetry.request_metrics import RequestMetrics
from baton.utils.errors import RequestError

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
    access: Authenticator
    meter: RequestMetrics | None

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
    access: Authenticator,
    administrator: AdminCoordinator | None = None,
    meter: RequestMetrics | None = None,
) -> FastAPI:
    """`access` guards every route and middleware, even one that is added later."""
    # FastAPI would otherwise look for OpenTelemetry's providers on every request.
    app = _App(openapi_url=None, redirect_slashes=False, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.access, app.meter, app.state.settings = access, meter, settings
    if meter:
        registry.register(meter)
    app.state.sessions = MemorySessionStore()
    endpoints = ENDPOINTS + (admin_endpoints(administrator) if administrator else [])
    app.router.routes += build_routes(endpoints, backend)  # first, as routes are tried in order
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
