"""Writes lines to standard error from a thread, so that a log reader that stops holds up nothing else."""

import atexit
import json
import logging
import os
import re
import textwrap
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from baton.config.settings import LogFormat
from baton.protocol.job import RequestLabel
from baton.telemetry.request_context import REQUEST_CONTEXT

MAX_UNWRITTEN_BYTES = 4 << 20  # lines beyond this are dropped, and counted
FLUSH_SECONDS = 1.0  # the longest that an exit waits for the reader
_BATCH_SECONDS = 0.01  # between writes, so that a busy server does not hand over the GIL for each line


class LogWriter:
    def __init__(self, describe_loss: Callable[[int], str]) -> None:
        """`describe_loss` makes the line that says how many were dropped."""
        self._describe_loss = describe_loss
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child inherits no thread
        atexit.register(self.flush)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._unwritten_bytes = self._dropped = 0
        self._thread: threading.Thread | None = None

    def write(self, line: str) -> None:
        """It never waits."""
        with self._changed:
            if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
                self._dropped += 1
            else:
                self._append(line)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten_bytes, FLUSH_SECONDS)

    def _append(self, line: str) -> None:
        self._lines.append(encoded := f"{line}\n".encode(errors="backslashreplace"))
        self._unwritten_bytes += len(encoded)
        self._changed.notify_all()
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="log", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                lines, self._lines = self._lines, []
            for piece in _whole_lines(lines):
                with suppress(OSError):  # nobody reads any more
                    while piece:
                        piece = piece[os.write(2, piece) :]
            with self._changed:
                self._unwritten_bytes -= sum(map(len, lines))
                if self._dropped:
                    self._append(self._describe_loss(self._dropped))
                    self._dropped = 0
                self._changed.notify_all()
            time.sleep(_BATCH_SECONDS)


def _whole_lines(lines: list[bytes], limit: int = 4096) -> list[bytes]:
    """A worker's processes share one pipe, which keeps a write whole only up to that limit."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > limit:
            pieces.append(b"")
        pieces[-1] += line
    return pieces


# One log format for every process: text, or one JSON object on each line.


_OUR_PACKAGES = ("baton", "baton_cli", "baton_decode", "baton_operator", "baton_prefill", "baton_router")
_HANDLE_REQUESTS = ("asyncio", "baton.api", "baton_router", "uvicorn")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def log_extra(label: RequestLabel | None, fields: Callable[[], dict[str, object]] = dict) -> dict[str, object]:
    """As a line's `extra`. Within a request's own task a line needs none. Only JSON asks for the fields."""
    return {"label": label, "fields": fields}


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().rstrip()
        if label := _label_of(record):
            message += "" if message.startswith(label.request_id) else f" | request {label.request_id}"
            message += f" | trace {label.trace_id}" if label.trace_id else ""
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {_on_one_line(message)}"
        return "\n".join(filter(None, [line, _exception_of(record)]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = _label_of(record) or RequestLabel("")
        known = {"request_id": label.request_id, "trace_id": label.trace_id, "exception": _exception_of(record)}
        fields = {name: value for name, value in known.items() if value} | getattr(record, "fields", dict)()
        return json_line(record.created, record.levelname.lower(), record.getMessage(), logger=record.name, **fields)


def json_line(at: float, level: str, message: str, **fields: object) -> str:
    time = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message} | fields, default=str)


def _label_of(record: logging.LogRecord) -> RequestLabel | None:
    context = REQUEST_CONTEXT.get()
    label: RequestLabel | None = getattr(record, "label", None) or (context.label if context else None)
    return label if label and label.request_id else None


def _on_one_line(text: str) -> str:
    """So that nothing that it quotes can pass for a line of ours, or steer a terminal."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _exception_of(record: logging.LogRecord) -> str:
    """Where requests are handled, an exception's message may quote one. Only its type and its frames are logged."""
    if not record.exc_info or not (error := record.exc_info[1]):
        return ""
    if record.name.startswith(_HANDLE_REQUESTS):
        return _outline(error, set()).rstrip()
    lines = "".join(traceback.format_exception(error)).splitlines()
    return textwrap.indent("\n".join(map(_on_one_line, lines)), "  ")


def _outline(error: BaseException | None, seen: set[int]) -> str:
    if error is None or id(error) in seen:
        return ""
    seen.add(id(error))
    causes = [
        error.__cause__ or error.__context__,
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    ]
    frames = "".join(traceback.format_tb(error.__traceback__))
    own = f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}\n"
    return "".join(_outline(cause, seen) for cause in causes) + own


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.writer = LogWriter(self._describe_loss)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.writer.write(self.format(record))
        except Exception:  # as every handler does
            self.handleError(record)
        if record.levelno >= logging.CRITICAL:  # the process is about to end
            self.writer.flush()

    def _describe_loss(self, count: int) -> str:
        message = f"{count} log lines were dropped, because nothing read them"
        return self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None))


_handler = _Handler()


def write_log_line(line: str) -> None:
    """For a line that another process has formatted."""
    _handler.writer.write(line)


def flush_logs() -> None:
    _handler.writer.flush()


def configure_logging(level: str, form: LogFormat = "text") -> None:
    """Libraries speak only to warn: at lower levels they may print URLs, headers and bodies."""
    _handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[_handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
