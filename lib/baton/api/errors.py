"""Error responses. Anthropic's routes use Anthropic's error format, and all other routes use OpenAI's."""

import logging
import re
from collections.abc import Mapping
from typing import Literal

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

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
MESSAGES_PATH = "/v1/messages"
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_TOKEN_COUNTS = re.compile(r"context length is (\d+) tokens\. The prompt has (\d+) tokens")
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
_MAX_PARAM_LENGTH = 200
_UNEXPECTED = RequestError("internal_error", "The server failed unexpectedly. Its log has the cause.")


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: ErrorCode


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


class AnthropicErrorDetail(msgspec.Struct):
    type: str
    message: str


class AnthropicError(msgspec.Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


def is_anthropic(path: str) -> bool:
    return path == MESSAGES_PATH or path.startswith(f"{MESSAGES_PATH}/")


def invalid(param: str, reason: str) -> RequestError:
    param = param[:_MAX_PARAM_LENGTH]  # the client may have chosen the name
    return RequestError("invalid_request", f"{param}: {reason}", param)


def error_body(error: RequestError, path: str = "", status: int | None = None) -> ErrorReply | AnthropicError:
    status = status or STATUS[error.code]
    message = error.message.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    if not is_anthropic(path):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return ErrorReply(ErrorDetail(message, kind, error.param, error.code))
    if error.code == "context_length_exceeded":
        # Agents look for this exact wording, and use its numbers to decide how much history to drop.
        if counts := _TOKEN_COUNTS.search(message):
            message = f"{counts[2]} tokens > {int(counts[1]) - 1} maximum"
        message = f"prompt is too long: {message}"
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return AnthropicError("error", AnthropicErrorDetail(kind, message))


def error_response(
    error: RequestError, path: str, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    status = status or STATUS[error.code]
    context = current_context()
    context.outcome, context.status, context.param = error.code, status, error.param
    body = msgspec.json.encode(error_body(error, path, status))
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def stream_failure(error: Exception) -> RequestError:
    """Record why a stream failed, and return the error to send. An unexpected error is logged, not sent."""
    if not isinstance(error, RequestError):
        log.error("A stream failed unexpectedly", exc_info=error)
        error = _UNEXPECTED
    current_context().outcome = error.code
    return error


def error_event(error: Exception) -> bytes:
    """The last server-sent event of a failed stream."""
    return b"data: %b\n\n" % msgspec.json.encode(error_body(stream_failure(error)))


async def handle_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    match error:
        case RequestError():
            return error_response(error, path)
        case HTTPException():
            rejection = RequestError("invalid_request", f"{error.detail}: {request.method} {path}")
            return error_response(rejection, path, error.status_code, error.headers)
        case RequestValidationError():
            detail = error.errors()[0]
            return error_response(invalid(".".join(map(str, detail["loc"][1:] or detail["loc"])), detail["msg"]), path)
    return error_response(_UNEXPECTED, path)  # Starlette raises it again, and uvicorn logs it
