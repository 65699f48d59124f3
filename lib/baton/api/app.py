"""The routes that every Baton server has."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from baton.api.access import ApiKeys, Guard, PoolToken
from baton.api.backend import Backend
from baton.api.errors import handle_error
from baton.api.openai_routes import add_openai_routes
from baton.core.errors import RequestError


def create_app(
    backend: Backend, registry: CollectorRegistry, token: str | None = None, keys: ApiKeys | None = None
) -> FastAPI:
    """Every route outside OPEN_PATHS, even one added later, demands the pool token if there is one, else a key."""
    app = FastAPI(title="Baton", openapi_url=None, redirect_slashes=False)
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

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    add_openai_routes(app, backend)
    return app
