"""A real Redis on loopback, for the benchmarks of the tiers and for the tests."""

import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import redis

from baton.store.redis import RedisServer
from baton.utils.errors import BatonError
from benchmarks.harness.control_plane import free_ports, running

_START_SECONDS = 30


class LocalRedis:
    process: "subprocess.Popen[bytes]"

    def __init__(self, program: str, folder: Path, **options: object) -> None:
        """Options are spelt with underscores."""
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client: Any = RedisServer(
            "127.0.0.1", self.port, 0, False, None, str(options.get("requirepass", "")) or None
        ).connect(10)
        options = {"bind": "127.0.0.1", "port": self.port, "save": "", "dir": folder} | options
        flags = (word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value))
        self._command, self._log, self._running = [program, *flags], folder / f"redis-{self.port}.log", ExitStack()

    def start(self) -> None:
        """Again with the same port and folder, if it has run before."""
        self.process = self._running.enter_context(running(self._command, self._log))
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(redis.RedisError):
                self.client.ping()
                return
            time.sleep(0.02)
        raise BatonError(f"redis-server did not start:\n{self._log.read_text()[-2000:]}")

    def kill(self) -> None:
        self._running.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
