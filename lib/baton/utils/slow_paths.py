"""Records this process's fallbacks to slower paths. A worker reports them, and its pool becomes Degraded.

Like the log, the record is one for the whole process, since any layer may have to fall back.
"""

import logging
import threading
from collections.abc import Callable
from typing import Literal

log = logging.getLogger(__name__)

SlowPathKind = Literal["kernels", "graphs", "transfer", "all_reduce"]
Listener = Callable[[SlowPathKind, str], None]

_MAX_DETAIL_CHARACTERS = 400
_first_details: dict[SlowPathKind, str] = {}
_listeners: list[Listener] = []
_lock = threading.RLock()


def report_slow_path(kind: SlowPathKind, detail: str) -> None:
    """`detail` is a sentence that says what is slower, and why. Any thread may call this, at any time."""
    log.warning("%s", detail)
    record_slow_path(kind, detail)


def record_slow_path(kind: SlowPathKind, detail: str) -> None:
    """As `report_slow_path` without the log line, for a report that another process has logged."""
    with _lock:
        if kind not in _first_details:
            line = _first_details[kind] = " ".join(detail.split())[:_MAX_DETAIL_CHARACTERS]
            for listener in _listeners:
                listener(kind, line)


def slow_paths() -> dict[SlowPathKind, str]:
    """The first report of each kind."""
    return dict(_first_details)


def watch_slow_paths(listener: Listener) -> None:
    """Calls `listener` with the first report of each kind, past or future. Its calls never overlap."""
    with _lock:
        _listeners.append(listener)
        for kind, detail in _first_details.items():
            listener(kind, detail)
