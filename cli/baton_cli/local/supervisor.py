"""Restarts a pool's processes when they die, and leaves none behind."""

import asyncio
import json
import logging
import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from baton.config.settings import LogFormat
from baton.telemetry.logs import json_line, write_log_line
from baton.utils.errors import BatonError
from baton_cli.local.parent_watch import LISTENER_VARIABLE, PIPE_VARIABLE

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 1 << 20
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 30.0
_EXIT_SECONDS = 3


@dataclass(frozen=True)
class ChildProcess:
    name: str
    command: str
    environment: dict[str, str]
    listener: socket.socket | None = None  # the supervisor keeps it, so that a restarted child has the same port
    ranks: int = 1


async def keep_running(child: ChildProcess, log_format: LogFormat, ready: asyncio.Event) -> None:
    """Until the pool has been `ready`, a child's exit stops the pool. After that, the child is restarted."""
    backoff = _MIN_BACKOFF_SECONDS
    while True:
        started = time.monotonic()
        status = await _run(child, log_format)
        if not ready.is_set():
            raise BatonError(f"{child.name} could not start (exit status {status})")
        if time.monotonic() - started > _MAX_BACKOFF_SECONDS:
            backoff = _MIN_BACKOFF_SECONDS
        log.warning("%s ended with status %d, and restarts in %g s", child.name, status, backoff)
        await asyncio.sleep(backoff)
        backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)


async def _run(child: ChildProcess, log_format: LogFormat) -> int:
    """Run the child to its end. If this is cancelled, the child ends first."""
    theirs, ours = os.pipe()
    inherited = {PIPE_VARIABLE: theirs} | ({LISTENER_VARIABLE: child.listener.fileno()} if child.listener else {})
    with open(ours, "wb") as parent_pipe, open(theirs, "rb"):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "baton_cli", child.command),
            env=child.environment | {name: str(descriptor) for name, descriptor in inherited.items()},
            pass_fds=list(inherited.values()),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=MAX_LINE_BYTES,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
        assert process.stdout
        # A worker's engine shares this pipe, so its end means that both of the worker's processes are gone.
        echo = asyncio.create_task(_echo(process.stdout, child.name, log_format))
        try:
            return await process.wait()
        finally:
            parent_pipe.close()
            await asyncio.wait([echo], timeout=_EXIT_SECONDS)
            if process.returncode is None and not echo.done():
                process.kill()
            await process.wait()


async def _echo(output: asyncio.StreamReader, name: str, log_format: LogFormat) -> None:
    while not output.at_eof():
        with suppress(ValueError):  # A line that is too long is dropped.
            if line := await output.readline():
                text = line.decode(errors="replace").rstrip()
                write_log_line(_as_json(name, text) if log_format == "json" else f"{name:<9} | {text}")


def _as_json(name: str, line: str) -> str:
    """Add the process's name. A line that is not JSON, such as a library's own output, becomes a message."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict):
            return json.dumps(fields | {"process": name})
    return json_line(time.time(), "warning", line, process=name)
