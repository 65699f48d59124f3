"""Asking the child process about a grammar, and remembering what it said."""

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
from typing import TypeVar

from baton.api.errors import invalid
from baton.api.grammars import child
from baton.core.errors import RequestError
from baton.core.job import MAX_GRAMMAR_CHARACTERS

REQUEST_SECONDS = 5  # of the child's processor time, after which a request may begin no other check
_REMEMBERED_VERDICTS = 8192
_REMEMBERED_CONVERSIONS = 32
_LONGEST_REASON = 500
_DEATHS: dict[int, str] = {
    signal.SIGPROF: f"takes more than {child.CPU_SECONDS} s to compile",
    signal.SIGSEGV: "nests or chains its definitions too deeply",
    signal.SIGBUS: "nests or chains its definitions too deeply",
    signal.SIGABRT: "takes too much memory to compile",
}

T = TypeVar("T")


class UncheckedGrammarError(Exception):
    """The work needs the child process, and must be done again on a thread that can wait for it."""


@dataclass
class Allowance:
    """What one request may ask of the child process. It counts processor time, which a busy machine does not add to."""

    may_wait: bool
    spent: float = 0.0
    abandoned: bool = False  # set from another thread

    def run(self, work: Callable[[], T]) -> T:
        token = _allowance.set(self)
        try:
            return work()
        finally:
            _allowance.reset(token)

    def admit(self, param: str) -> None:
        if not self.may_wait:
            raise UncheckedGrammarError
        if self.abandoned:
            raise CancelledError
        if self.spent > REQUEST_SECONDS:
            raise invalid(param, f"this request's schemas and grammars take more than {REQUEST_SECONDS} s to check")


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


class _Child:
    """It starts when it is first needed, and again after a grammar has killed it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._end)

    def ask(self, operation: str, text: str, param: str) -> tuple[bool, str]:
        allowance = _allowance.get() or Allowance(may_wait=True)
        allowance.admit(param)
        with self._lock:
            process = self._running()
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps([operation, text]).encode() + b"\n")
                process.stdin.flush()
            if (line := process.stdout.readline()).endswith(b"\n"):
                succeeded, result, seconds = json.loads(line)
                allowance.spent += seconds
                return succeeded, result if succeeded else result[:_LONGEST_REASON].strip()
            status = process.wait()
        if reason := _DEATHS.get(-status):
            raise invalid(param, reason)
        raise RequestError("internal_error", f"The process that checks grammars ended with status {status}.")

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


_child = _Child()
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
        _, fault = _child.ask("validate", grammar, param)
        with _verdicts_lock:
            _verdicts[key] = fault
            if len(_verdicts) > _REMEMBERED_VERDICTS:
                del _verdicts[next(iter(_verdicts))]
    return fault


@functools.lru_cache(_REMEMBERED_CONVERSIONS)
def as_lark(grammar: str, param: str) -> str:
    """From Lark or GBNF."""
    check_size(grammar, param)
    succeeded, result = _child.ask("convert", grammar, param)
    if not succeeded:
        raise invalid(param, result)
    check_size(result, param)
    return result
