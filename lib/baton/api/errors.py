"""Every failure in an error envelope: Anthropic's on its routes, and OpenAI's on all others."""

import logging
from collections.abc import Mapping

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from baton.api.anthropic.errors import AnthropicError, anthropic_error, is_anthropic
from baton.telemetry.request_context import current_context
from baton.utils.errors import ErrorCode, RequestError

log = logging.getLogger(__name__)

STATUS: dict[ErrorCode, int] = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "conflict": 409,
    "request_too_large": 413,
    "overloaded": 429,
    "internal_error": 500,
    "transfer_failed": 502,
    "worker_lost": 502,
    "unavailable": 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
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


def error_body(error: RequestError, path: str = "", status: int | None = None) -> ErrorReply | AnthropicError:
    status = status or STATUS[error.code]
    message = error.message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    if is_anthropic(path):
        return anthropic_error(error.code, status, message)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return ErrorReply(ErrorDetail(message, kind, error.param, error.code))


def error_response(
    error: RequestError, path: str, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    status = status or STATUS[error.code]
    context = current_context()
    context.outcome, context.status, context.param = error.code, status, error.param
    body = msgspec.json.encode(error_body(error, path, status))
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def stream_failure(error: Exception) -> RequestError:
    """What to tell the client of a stream that has failed."""
    if not isinstance(error, RequestError):
        log.error("A stream failed unexpectedly", exc_info=error)
        error = _UNEXPECTED
    current_context().outcome = error.code
    return error


def error_event(error: Exception) -> bytes:
    """The last event of a stream that has failed."""
    return b"data: %b\n\n" % msgspec.json.encode(error_body(stream_failure(error)))


async def handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case RequestError():
            return error_response(error, path)
        case HTTPException():
            refusal = RequestError("invalid_request", f"{error.detail}: {request.method} {path}")
            return error_response(refusal, path, error.status_code, error.headers)
        case RequestValidationError():
            fault = error.errors()[0]
            return error_response(invalid(".".join(map(str, fault["loc"][1:] or fault["loc"])), fault["msg"]), path)
    return error_response(_UNEXPECTED, path)  # Starlette raises it again, and uvicorn logs it
