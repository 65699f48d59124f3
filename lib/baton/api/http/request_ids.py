"""Gives every request an id, which is returned in `X-Request-Id` and starts its job ids and log lines."""

import os
import re
import time
from collections.abc import Container

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.errors import is_anthropic
from baton.api.http.caller import Caller
from baton.telemetry.request_context import REQUEST_CONTEXT, RequestContext
from baton.telemetry.request_metrics import RequestMetrics
from baton.telemetry.tracing import parse_trace_headers

_HEADER = b"x-request-id"
_SAFE = re.compile(rb"[\w.:/+=-]{1,128}")
_UNIQUE_ID = "baton.unique_id"


def unique_id(scope: Scope) -> str:
    """The request's id. If the client chose it, it has a random suffix, since two clients may choose the same."""
    return str(scope[_UNIQUE_ID])


def make_id_deterministic(scope: Scope, name: str) -> None:
    """Derive the unique id from the caller and `name`, so that a retry gets the same id on every router."""
    digest = Caller.of(scope).public_id(name)
    scope[_UNIQUE_ID] = f"{name}-{digest}" if _SAFE.fullmatch(name.encode()) else digest


def with_request_ids(app: ASGIApp, metrics: RequestMetrics | None, paths: Container[str]) -> ASGIApp:
    """Middleware that also creates each request's context, and measures POSTs to `paths`."""

    async def identify(scope: Scope, receive: Receive, send: Send) -> None:
        arrived, headers = time.monotonic(), dict(scope["headers"])
        generated, given = os.urandom(12).hex(), headers.get(_HEADER, b"")
        if _SAFE.fullmatch(given):
            echoed, scope[_UNIQUE_ID] = given, f"{given.decode()}-{generated}"
        else:
            echoed, scope[_UNIQUE_ID] = generated.encode(), generated
        id_headers = [(_HEADER, echoed)]
        if is_anthropic(scope["path"]):
            id_headers.append((b"request-id", echoed))  # for Anthropic's SDK

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers]
            await send(message)

        if scope["type"] != "http":
            REQUEST_CONTEXT.set(None)
            return await app(scope, receive, send)
        # It is never reset: the task belongs to this request, and uvicorn logs a failure after this has returned.
        context = RequestContext(parse_trace_headers(echoed.decode(), headers), scope["path"], arrived)
        REQUEST_CONTEXT.set(context)
        if not metrics or scope["method"] != "POST":
            return await app(scope, receive, send_with_id)
        if context.path not in paths:
            await app(scope, receive, send_with_id)
            metrics.close_unmeasured(context)
            return
        metrics.open(context)
        try:
            await app(scope, receive, send_with_id)
        finally:
            metrics.close(context)

    return identify
