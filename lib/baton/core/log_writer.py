"""Writes lines to standard error from a thread, so that a log reader that stops holds up nothing else."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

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
