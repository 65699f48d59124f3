"""Validates grammars in subprocesses, and caches the results.

There are two subprocesses, so that a quick check never waits for a slow one. A grammar goes to the slow one if it is
large, or once its request has used up its time in the quick one.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from baton.api.errors import invalid
from baton.api.input.structured_output import validator_process
from baton.protocol.job import MAX_GRAMMAR_CHARACTERS
from baton.utils.errors import RequestError

CHECK_SECONDS = 5  # CPU time for each grammar
REQUEST_SECONDS = 5  # CPU time after which a request may start no further check
QUICK_SECONDS = 0.1  # CPU time in the quick subprocess, for each grammar and for each request
QUICK_CHARACTERS = 32 << 10
_INLINE_SECONDS = 0.005  # CPU time for building grammars, after which a request leaves the event loop
_MAX_CACHED_RESULTS = 8192
_MAX_CACHED_CONVERSIONS = 32
_MAX_REASON_LENGTH = 500
_SIGNAL_REASONS: dict[int, str] = {
    signal.SIGPROF: f"takes more than {CHECK_SECONDS} s to compile",
    signal.SIGSEGV: "nests or chains its definitions too deeply",
    signal.SIGBUS: "nests or chains its definitions too deeply",
    signal.SIGABRT: "takes too much memory to compile",
}

T = TypeVar("T")


class ValidationNeededError(Exception):
    """Preprocessing needs a grammar validated, and must be run again on a thread that may wait for that."""

    def __init__(self, slow: bool) -> None:
        self.slow = slow


@dataclass
class ValidationBudget:
    """One request's use of the validators. It counts CPU time, so a busy machine does not use it up."""

    may_wait_for: Literal["none", "quick", "any"]  # the checks that its current thread may wait for
    spent: float = 0.0
    abandoned: bool = False  # set from another thread

    def run(self, work: Callable[[], T]) -> T:
        token = _budget.set(self)
        try:
            return work()
        finally:
            _budget.reset(token)

    def admit(self, param: str, slow: bool) -> None:
        if self.may_wait_for == "none" or (slow and self.may_wait_for == "quick"):
            raise ValidationNeededError(slow)
        if self.abandoned:
            raise CancelledError
        if self.spent > REQUEST_SECONDS:
            raise invalid(param, f"this request's schemas and grammars take more than {REQUEST_SECONDS} s to check")


_budget: ContextVar[ValidationBudget | None] = ContextVar("validation budget", default=None)


@contextlib.contextmanager
def charged(param: str) -> Iterator[None]:
    """Count a step of building a grammar in this process towards the request's budget."""
    started = time.thread_time()
    try:
        yield
    finally:
        if budget := _budget.get():
            budget.spent += time.thread_time() - started
            if budget.spent > _INLINE_SECONDS:
                budget.admit(param, slow=budget.spent >= QUICK_SECONDS)


class _Validator:
    """A validator subprocess. It starts on first use, and again after a grammar has crashed it."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def request(self, operation: str, text: str) -> tuple[bool, str, float] | int:
        """Return the subprocess's reply, or its exit status if it died."""
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps([operation, text, self._limit_seconds]).encode() + b"\n")
                process.stdin.flush()
            if (line := process.stdout.readline()).endswith(b"\n"):
                succeeded, result, seconds = json.loads(line)
                return succeeded, result, seconds
            return process.wait()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            command, pipe = [sys.executable, "-P", "-m", validator_process.__name__], subprocess.PIPE
            # Its stderr is dropped, because it may quote a request.
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        return self._process

    def _stop(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()


def _run(operation: str, text: str, param: str, budget: ValidationBudget | None = None) -> tuple[bool, str]:
    budget = budget or _budget.get() or ValidationBudget(may_wait_for="any")
    slow = len(text) > QUICK_CHARACTERS or budget.spent >= QUICK_SECONDS
    budget.admit(param, slow)
    reply = (_slow_validator if slow else _quick_validator).request(operation, text)
    if not isinstance(reply, int):
        succeeded, result, seconds = reply
        budget.spent += seconds
        return succeeded, result if succeeded else result[:_MAX_REASON_LENGTH].strip()
    if reply == -signal.SIGPROF and not slow:
        budget.spent += QUICK_SECONDS
        return _run(operation, text, param, budget)
    if reason := _SIGNAL_REASONS.get(-reply):
        raise invalid(param, reason)
    raise RequestError("internal_error", f"The process that checks grammars ended with status {reply}.")


_quick_validator, _slow_validator = _Validator(QUICK_SECONDS), _Validator(CHECK_SECONDS)
_results: dict[bytes, str] = {}
_results_lock = threading.Lock()


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(param, f"is too large: a grammar may have at most {MAX_GRAMMAR_CHARACTERS} characters")


def grammar_error(grammar: str, param: str) -> str:
    """Why llguidance rejects the grammar, or "" if it does not. A grammar that is over a limit raises instead."""
    check_size(grammar, param)
    key = hashlib.sha256(grammar.encode()).digest()
    if (error := _results.get(key)) is None:
        _, error = _run("validate", grammar, param)
        with _results_lock:
            _results[key] = error
            if len(_results) > _MAX_CACHED_RESULTS:
                del _results[next(iter(_results))]
    return error


@functools.lru_cache(_MAX_CACHED_CONVERSIONS)
def as_lark(grammar: str, param: str) -> str:
    """Convert a GBNF grammar to Lark. A Lark grammar stays as it is."""
    check_size(grammar, param)
    succeeded, result = _run("convert", grammar, param)
    if not succeeded:
        raise invalid(param, result)
    check_size(result, param)
    return result


def dump_grammar(parts: list[dict[str, Any]], param: str) -> str:
    try:
        return json.dumps({"grammars": parts}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise invalid(param, "holds a number that is not finite") from None


def build_grammar(parts: list[dict[str, Any]], param: str, what: str) -> str:
    """Serialize and validate a grammar. `what` names it in the error."""
    grammar = dump_grammar(parts, param)
    if error := grammar_error(grammar, param):
        raise invalid(param, f"{what} cannot be enforced: {error}")
    return grammar
