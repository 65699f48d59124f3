"""Asking a child process about a grammar, and remembering what it said.

There are two children, so that a quick check never waits for a slow one. A grammar goes to the slow one if it is large,
or once its request has used up its time in the quick one.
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
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeVar

from baton.api.errors import invalid
from baton.api.input.structured_output import child
from baton.protocol.job import MAX_GRAMMAR_CHARACTERS
from baton.utils.errors import RequestError

CHECK_SECONDS = 5  # of processor time, for each grammar
REQUEST_SECONDS = 5  # likewise, after which a request may begin no other check
QUICK_SECONDS = 0.1  # likewise, in the quick child: for each grammar, and after which a request leaves it
QUICK_CHARACTERS = 32 << 10
_REMEMBERED_VERDICTS = 8192
_REMEMBERED_CONVERSIONS = 32
_LONGEST_REASON = 500
_DEATHS: dict[int, str] = {
    signal.SIGPROF: f"takes more than {CHECK_SECONDS} s to compile",
    signal.SIGSEGV: "nests or chains its definitions too deeply",
    signal.SIGBUS: "nests or chains its definitions too deeply",
    signal.SIGABRT: "takes too much memory to compile",
}

T = TypeVar("T")


class UncheckedGrammarError(Exception):
    """The work needs a child process, and must be done again on a thread that can wait for it."""

    def __init__(self, slow: bool) -> None:
        self.slow = slow


@dataclass
class Allowance:
    """What one request may ask of the children. It counts processor time, which a busy machine does not add to."""

    waits_for: Literal["none", "quick", "any"]  # the checks that its current thread may wait for
    spent: float = 0.0
    abandoned: bool = False  # set from another thread

    def run(self, work: Callable[[], T]) -> T:
        token = _allowance.set(self)
        try:
            return work()
        finally:
            _allowance.reset(token)

    def admit(self, param: str, slow: bool) -> None:
        if self.waits_for == "none" or (slow and self.waits_for == "quick"):
            raise UncheckedGrammarError(slow)
        if self.abandoned:
            raise CancelledError
        if self.spent > REQUEST_SECONDS:
            raise invalid(param, f"this request's schemas and grammars take more than {REQUEST_SECONDS} s to check")


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


class _Child:
    """It starts when it is first needed, and again after a grammar has killed it."""

    def __init__(self, limit_seconds: float) -> None:
        self._limit_seconds = limit_seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._end)

    def ask(self, operation: str, text: str) -> tuple[bool, str, float] | int:
        """Its answer, or the status with which it ended."""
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
            self._end()
            command, pipe = [sys.executable, "-P", "-m", child.__name__], subprocess.PIPE
            # What it would print may quote a request.
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        return self._process

    def _end(self) -> None:
        if self._process:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()


def _ask(operation: str, text: str, param: str, allowance: Allowance | None = None) -> tuple[bool, str]:
    allowance = allowance or _allowance.get() or Allowance(waits_for="any")
    slow = len(text) > QUICK_CHARACTERS or allowance.spent >= QUICK_SECONDS
    allowance.admit(param, slow)
    answer = (_slow_child if slow else _quick_child).ask(operation, text)
    if not isinstance(answer, int):
        succeeded, result, seconds = answer
        allowance.spent += seconds
        return succeeded, result if succeeded else result[:_LONGEST_REASON].strip()
    if answer == -signal.SIGPROF and not slow:
        allowance.spent += QUICK_SECONDS
        return _ask(operation, text, param, allowance)
    if reason := _DEATHS.get(-answer):
        raise invalid(param, reason)
    raise RequestError("internal_error", f"The process that checks grammars ended with status {answer}.")


_quick_child, _slow_child = _Child(QUICK_SECONDS), _Child(CHECK_SECONDS)
_verdicts: dict[bytes, str] = {}
_verdicts_lock = threading.Lock()


def check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(param, f"is too large: a grammar may have at most {MAX_GRAMMAR_CHARACTERS} characters")


def fault_of(grammar: str, param: str) -> str:
    """Why llguidance refuses the grammar, or "". One that is over a limit raises instead."""
    check_size(grammar, param)
    key = hashlib.sha256(grammar.encode()).digest()
    if (fault := _verdicts.get(key)) is None:
        _, fault = _ask("validate", grammar, param)
        with _verdicts_lock:
            _verdicts[key] = fault
            if len(_verdicts) > _REMEMBERED_VERDICTS:
                del _verdicts[next(iter(_verdicts))]
    return fault


@functools.lru_cache(_REMEMBERED_CONVERSIONS)
def as_lark(grammar: str, param: str) -> str:
    """From Lark or GBNF."""
    check_size(grammar, param)
    succeeded, result = _ask("convert", grammar, param)
    if not succeeded:
        raise invalid(param, result)
    check_size(result, param)
    return result
