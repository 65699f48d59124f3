"""Anthropic's error envelope."""

import re
from typing import Literal

from msgspec import Struct

from baton.utils.errors import ErrorCode

MESSAGES_PATH = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_TOKEN_COUNTS = re.compile(r"context length is (\d+) tokens\. The prompt has (\d+) tokens")


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct):
    type: Literal["error"]
    error: AnthropicErrorDetail


def is_anthropic(path: str) -> bool:
    return path == MESSAGES_PATH or path.startswith(f"{MESSAGES_PATH}/")


def anthropic_error(code: ErrorCode, status: int, message: str) -> AnthropicError:
    if code == "context_length_exceeded":
        # An agent shortens its history when it reads these words, and by as much as these numbers say.
        if counts := _TOKEN_COUNTS.search(message):
            message = f"{counts[2]} tokens > {int(counts[1]) - 1} maximum"
        message = f"prompt is too long: {message}"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return AnthropicError("error", AnthropicErrorDetail(kind, message))
