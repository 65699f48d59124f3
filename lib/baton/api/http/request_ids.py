"""Every reply names its request in `X-Request-Id`. Its jobs' ids, and so its log lines, start with that name."""

import re
import secrets
import time
from collections.abc import Container

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.anthropic.errors import is_anthropic
from baton.api.http.caller import Caller
from baton.telemetry.request_context import REQUEST_CONTEXT, RequestContext
from baton.telemetry.request_metrics import RequestMetrics
from baton.telemetry.tracing import parse_trace_headers

_HEADER = b"x-request-id"
_SAFE = re.compile(rb"[\w.:/+=-]{1,128}")
_UNIQUE_ID, _SHOWN_ID = "baton.unique_id", "baton.shown_id"


def unique_id(scope: Scope) -> str:
    """The request's id, and a random tail if the client chose it: two clients may choose the same."""
    return str(scope[_UNIQUE_ID])


def header_id(scope: Scope) -> str:
    """As in the reply's header."""
    return str(scope[_SHOWN_ID].decode())


def make_id_deterministic(scope: Scope, name: str) -> None:
    """From here on its unique id is the same on every router, for every request of this caller that has this name."""
    digest = Caller.of(scope).public_id(name)
    scope[_UNIQUE_ID] = f"{name}-{digest}" if _SAFE.fullmatch(name.encode()) else digest


def with_request_ids(app: ASGIApp, meter: RequestMetrics | None = None, metered: Container[str] = ()) -> ASGIApp:
    """Each request also gets its RequestContext, which the meter follows for a POST to one of the `metered` paths."""

    async def identify(scope: Scope, receive: Receive, send: Send) -> None:
        arrived, headers = time.monotonic(), dict(scope["headers"])
        minted, given = secrets.token_hex(12), headers.get(_HEADER, b"")
        if _SAFE.fullmatch(given):
            shown, scope[_UNIQUE_ID] = given, f"{given.decode()}-{minted}"
        else:
            shown, scope[_UNIQUE_ID] = minted.encode(), minted
        scope[_SHOWN_ID] = shown
        names = (_HEADER, b"request-id") if is_anthropic(scope["path"]) else (_HEADER,)  # where its SDK looks

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *((name, shown) for name in names)]
            await send(message)

        if scope["type"] != "http":
            REQUEST_CONTEXT.set(None)
            return await app(scope, receive, send)
        # It is never reset: the task is this request's own, and uvicorn logs a failure after this has returned.
        REQUEST_CONTEXT.set(
            context := RequestContext(parse_trace_headers(shown.decode(), headers), scope["path"], arrived)
        )
        if not meter or scope["method"] != "POST":
            return await app(scope, receive, send_with_id)
        if context.path not in metered:
            await app(scope, receive, send_with_id)
            meter.close_unmetered(context)
            return
        meter.open(context)
        try:
            await app(scope, receive, send_with_id)
        finally:
            meter.close(context)

    return identify
