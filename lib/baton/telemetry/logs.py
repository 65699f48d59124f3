"""Logging for every process, as text or as one JSON object on each line."""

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


class _BackgroundHandler(logging.Handler):
    """Writes lines to standard error from a thread, so that a stalled log reader blocks nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child inherits no thread
        atexit.register(self.wait_until_written)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._lines: list[bytes] = []
        self._unwritten_bytes = self._dropped = 0
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.write(self.format(record))
        except Exception:  # as in the standard handlers
            self.handleError(record)
        if record.levelno >= logging.CRITICAL:  # The process is about to exit.
            self.wait_until_written()

    def write(self, line: str) -> None:
        """Queue a formatted line, or drop it if too many are queued. This never blocks."""
        with self._changed:
            if self._unwritten_bytes > MAX_UNWRITTEN_BYTES:
                self._dropped += 1
            else:
                self._append(line)

    def wait_until_written(self) -> None:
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
            for piece in _atomic_writes(lines):
                with suppress(OSError):  # nobody reads any more
                    while piece:
                        piece = piece[os.write(2, piece) :]
            with self._changed:
                self._unwritten_bytes -= sum(map(len, lines))
                if self._dropped:
                    message = f"{self._dropped} log lines were dropped, because nothing read them"
                    self._append(self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)))
                    self._dropped = 0
                self._changed.notify_all()
            time.sleep(_BATCH_SECONDS)


def _atomic_writes(lines: list[bytes], limit: int = 4096) -> list[bytes]:
    """Group lines into writes of at most `limit` bytes, which are atomic on a pipe that processes share."""
    pieces = [b""]
    for line in lines:
        if len(pieces[-1]) + len(line) > limit:
            pieces.append(b"")
        pieces[-1] += line
    return pieces


_OUR_PACKAGES = ("baton", "baton_cli", "baton_decode", "baton_operator", "baton_prefill", "baton_router")
_REQUEST_LOGGERS = ("asyncio", "baton.api", "baton.telemetry", "baton_router", "uvicorn")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def log_extra(label: RequestLabel | None, fields: Callable[[], dict[str, object]] = dict) -> dict[str, object]:
    """The `extra` that names a request outside its own task. `fields` is called only for the JSON format."""
    return {"label": label, "fields": fields}


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().rstrip()
        if label := _label_of(record):
            message += "" if message.startswith(label.request_id) else f" | request {label.request_id}"
            message += f" | trace {label.trace_id}" if label.trace_id else ""
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {_escape_controls(message)}"
        return "\n".join(filter(None, [line, _exception_of(record)]))


class _JsonFormatter(logging.Formatter):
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


def _escape_controls(text: str) -> str:
    """Escape control characters, so that quoted text cannot forge a log line or control a terminal."""
    if text.isprintable():
        return text
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _exception_of(record: logging.LogRecord) -> str:
    """Where requests are handled, an exception's message may quote one. Only its type and its frames are logged."""
    if not record.exc_info or not (error := record.exc_info[1]):
        return ""
    if record.name.startswith(_REQUEST_LOGGERS):
        return _traceback_without_messages(error, set()).rstrip()
    lines = "".join(traceback.format_exception(error)).splitlines()
    return textwrap.indent("\n".join(map(_escape_controls, lines)), "  ")


def _traceback_without_messages(error: BaseException | None, seen: set[int]) -> str:
    if error is None or id(error) in seen:
        return ""
    seen.add(id(error))
    causes = [
        error.__cause__ or error.__context__,
        *(error.exceptions if isinstance(error, BaseExceptionGroup) else ()),
    ]
    frames = "".join(traceback.format_tb(error.__traceback__))
    own = f"Traceback (most recent call last):\n{frames}{type(error).__qualname__}\n"
    return "".join(_traceback_without_messages(cause, seen) for cause in causes) + own


_handler = _BackgroundHandler()
write_log_line, flush_logs = _handler.write, _handler.wait_until_written


def configure_logging(level: str, form: LogFormat = "text") -> None:
    """Set the level of Baton's loggers. Libraries stay at WARNING, since below it they may log URLs and bodies."""
    _handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter())
    logging.basicConfig(handlers=[_handler], level=logging.WARNING)
    logging.captureWarnings(True)
    for package in _OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())
