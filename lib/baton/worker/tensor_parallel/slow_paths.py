"""Carries a follower's slow paths to the leader, on the direction of the control socket that nothing else uses."""

import socket
import threading
from contextlib import suppress

from baton.utils.framing import FrameReader, frame
from baton.utils.slow_paths import SlowPathKind, record_slow_path, watch_slow_paths

_Report = tuple[SlowPathKind, str]


def send_slow_paths(control: socket.socket) -> None:
    watch_slow_paths(lambda kind, detail: control.sendall(frame((kind, detail))))


def receive_slow_paths(control: socket.socket, rank: int) -> None:
    """Starts a thread that records them as the leader's own, until the follower exits."""

    def receive() -> None:
        reader = FrameReader[_Report](_Report)
        with suppress(EOFError, ConnectionError):
            while True:
                kind, detail = reader.receive(control)
                record_slow_path(kind, f"Rank {rank}: {detail}")

    threading.Thread(target=receive, name="slow-paths", daemon=True).start()
