"""Every failure as OpenAI's error envelope."""

import logging
from collections.abc import Mapping

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from baton.core.errors import ErrorCode, RequestError

log = logging.getLogger(__name__)

STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "model_not_found": 404,
    "request_too_large": 413,
    "overloaded": 429,
    "internal_error": 500,
    "transfer_failed": 502,
    "worker_lost": 502,
    "unavailable": 503,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_LONGEST_PARAM = 200
_UNEXPECTED = RequestError("internal_error", "The server failed unexpectedly. Its log has the cause.")


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: ErrorCode


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def invalid(param: str, reason: str) -> RequestError:
    param = param[:_LONGEST_PARAM]  # it may be a name of the client's own
    return RequestError("invalid_request", f"{param}: {reason}", param)


def _envelope(error: RequestError) -> bytes:
    status = STATUS[error.code]
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = error.message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return msgspec.json.encode(ErrorReply(ErrorDetail(message, kind, error.param, error.code)))


def error_response(
    error: RequestError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    status = status or STATUS[error.code]
    return Response(_envelope(error), status, headers or _HEADERS.get(status), "application/json")


def error_event(error: Exception) -> bytes:
    """The last event of a stream that has failed."""
    if not isinstance(error, RequestError):
        log.error("A stream failed unexpectedly", exc_info=error)
        error = _UNEXPECTED
    return b"data: %b\n\n" % _envelope(error)


async def handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return error_response(error)
        case HTTPException():
            refusal = RequestError("invalid_request", f"{error.detail}: {request.method} {request.scope['path']}")
            return error_response(refusal, error.status_code, error.headers)
        case RequestValidationError():
            fault = error.errors()[0]
            return error_response(invalid(".".join(map(str, fault["loc"][1:] or fault["loc"])), fault["msg"]))
    return error_response(_UNEXPECTED)  # Starlette raises it again, and uvicorn logs it
