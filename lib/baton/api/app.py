"""The FastAPI application that routers and workers both serve."""

from functools import cache

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp

from baton.api.admin.coordinator import AdminCoordinator
from baton.api.admin.serving import admin_endpoints
from baton.api.anthropic import serving as anthropic
from baton.api.backend import Backend
from baton.api.errors import handle_error
from baton.api.http.auth import Authenticator
from baton.api.http.endpoint import Endpoint, build_routes
from baton.api.http.openapi import build_openapi
from baton.api.http.request_ids import with_request_ids
from baton.api.openai import serving as openai
from baton.api.openai import tokenize
from baton.api.pooling import embeddings, rerank
from baton.api.responses import serving as responses
from baton.api.sglang import serving as sglang
from baton.api.sglang import sessions
from baton.api.sglang.session_store import MemorySessionStore
from baton.config.settings import ApiSettings
from baton.telemetry.request_metrics import RequestMetrics
from baton.utils.errors import RequestError

_APIS = openai, responses, anthropic, sglang, sessions, tokenize, embeddings, rerank
ENDPOINTS: list[Endpoint] = [endpoint for module in _APIS for endpoint in module.routes]


class _App(FastAPI):
    auth: Authenticator
    request_metrics: RequestMetrics | None

    def build_middleware_stack(self) -> ASGIApp:
        """Request ids are outermost, so that a 500 has one too. CORS precedes auth, as a preflight has no key."""
        app = self.auth.guard(super().build_middleware_stack())
        if origins := self.state.settings.allowed_origins:
            app = CORSMiddleware(app, origins, ["GET", "POST"], ["*"], expose_headers=["*"], allow_private_network=True)
        return with_request_ids(app, self.request_metrics, {each.path for each in ENDPOINTS})


def create_app(
    backend: Backend,
    registry: CollectorRegistry,
    settings: ApiSettings,
    auth: Authenticator,
    coordinator: AdminCoordinator | None = None,
    request_metrics: RequestMetrics | None = None,
) -> FastAPI:
    """`auth` guards every route and middleware, including those that are added later."""
    # FastAPI would otherwise look for OpenTelemetry's providers on every request.
    app = _App(openapi_url=None, redirect_slashes=False, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.auth, app.request_metrics, app.state.settings = auth, request_metrics, settings
    if request_metrics:
        registry.register(request_metrics)
    app.state.sessions = MemorySessionStore()
    endpoints = ENDPOINTS + (admin_endpoints(coordinator) if coordinator else [])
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

    document = cache(lambda: JSONResponse(build_openapi(app, ENDPOINTS)))  # late, when all routes have been added

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return document()

    return app
