"""One log format for every process: text, or one JSON object on each line."""

import json
import logging
import re
import textwrap
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal

from baton.core.course import COURSE
from baton.core.job import Label
from baton.core.log_writer import LogWriter

LogFormat = Literal["text", "json"]

_OUR_PACKAGES = ("baton", "baton_cli", "baton_decode", "baton_operator", "baton_prefill", "baton_router")
_HANDLE_REQUESTS = ("asyncio", "baton.api", "baton_router", "uvicorn")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def about(label: Label | None, fields: Callable[[], dict[str, object]] = dict) -> dict[str, object]:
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
        label = _label_of(record) or Label("")
        known = {"request_id": label.request_id, "trace_id": label.trace_id, "exception": _exception_of(record)}
        fields = {name: value for name, value in known.items() if value} | getattr(record, "fields", dict)()
        return json_line(record.created, record.levelname.lower(), record.getMessage(), logger=record.name, **fields)


def json_line(at: float, level: str, message: str, **fields: object) -> str:
    time = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message} | fields, default=str)


def _label_of(record: logging.LogRecord) -> Label | None:
    course = COURSE.get()
    label: Label | None = getattr(record, "label", None) or (course.label if course else None)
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
