"""Errors whose message is meant for the user, and which are therefore shown without a traceback."""

import signal
from typing import Literal

ErrorCode = Literal[
    "invalid_request",
    "context_length_exceeded",
    "unauthorized",
    "forbidden",
    "model_not_found",
    "conflict",
    "request_too_large",
    "overloaded",
    "internal_error",
    "transfer_failed",
    "worker_lost",
    "unavailable",
]

# The operator looks for these phrases in a failed worker's last log line.
MODEL_REFUSED = "Cannot serve the model"
OUT_OF_MEMORY = "lack of memory"

WEIGHTS_REPLACED = "The pool's weights were replaced during the request."


class BatonError(Exception):
    """An error that the user can fix, such as a bad setting, manifest or checkpoint."""


class RequestError(BatonError):
    """One request was refused or has failed. `param` names the field at fault."""

    def __init__(self, code: ErrorCode, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.message = message
        self.param = param


class ModelReplacedError(RequestError):
    """The pool no longer serves the job's weights. If no output was sent yet, the request can retry on the new ones."""


def prompt_too_long(prompt_tokens: int, context_tokens: int, param: str = "prompt") -> RequestError:
    # Clients match on the first sentence.
    message = (
        f"This model's maximum context length is {context_tokens} tokens. "
        f"The prompt has {prompt_tokens} tokens, which leaves none for an answer."
    )
    return RequestError("context_length_exceeded", message, param)


def process_ended(name: str, status: int) -> BatonError:
    hint = f": it was killed, perhaps for {OUT_OF_MEMORY}" if status == -signal.SIGKILL else ""
    return BatonError(f"{name} ended with status {status}{hint}")
