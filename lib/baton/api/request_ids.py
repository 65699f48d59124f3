"""Every reply names its request in `X-Request-Id`. Its jobs' ids, and so its log lines, start with that name."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.access import credentials, owned
from baton.api.anthropic.errors import is_anthropic

_HEADER = b"x-request-id"
_SAFE = re.compile(rb"[\w.:/+=-]{1,128}")
_UNIQUE_ID, _SHOWN_ID = "baton.unique_id", "baton.shown_id"


def unique_id(scope: Scope) -> str:
    """The request's id, and a random tail if the client chose it: two clients may choose the same."""
    return str(scope[_UNIQUE_ID])


def make_repeatable(scope: Scope) -> str:
    """From here on its unique id is the same wherever the same client uses the same request id."""
    shown = scope[_SHOWN_ID].decode()
    scope[_UNIQUE_ID] = f"{shown}-{owned(credentials(Headers(scope=scope)), shown)[:24]}"
    return unique_id(scope)


def with_request_ids(app: ASGIApp) -> ASGIApp:
    async def identify(scope: Scope, receive: Receive, send: Send) -> None:
        minted, given = secrets.token_hex(12), dict(scope["headers"]).get(_HEADER, b"")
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

        await app(scope, receive, send_with_id if scope["type"] == "http" else send)

    return identify
