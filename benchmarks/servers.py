"""Starts servers on loopback, stops them, and measures what they use while idle."""

import asyncio
import contextlib
import os
import shlex
import signal
import socket
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil

from baton.core.errors import BatonError

BATON = str(Path(sys.executable).with_name("baton"))
START_SECONDS = 600  # a first start downloads the model
STOP_SECONDS = 30
SETTLE_SECONDS = 2.0
IDLE_SECONDS = 10.0


@dataclass(frozen=True)
class Server:
    url: str
    pid: int


@contextlib.asynccontextmanager
async def launch(command: Sequence[str]) -> AsyncIterator[Server]:
    """Run `command --port N` until the block ends. Its output is shown only if it fails to start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(
                *command, "--port", str(port), stdin=asyncio.subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        except OSError as error:
            raise BatonError(f"Cannot run {command[0]}: {error.strerror}") from None
        try:
            if not await _becomes_ready(url, process):
                log.seek(0)
                output = log.read()[-4000:].decode(errors="replace")
                raise BatonError(f"`{shlex.join(command)}` did not become ready:\n{output}")
            yield Server(url, process.pid)
        finally:
            await _stop(process)


async def _becomes_ready(url: str, process: asyncio.subprocess.Process) -> bool:
    deadline = time.monotonic() + START_SECONDS
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as http:
        while process.returncode is None and time.monotonic() < deadline:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with http.get(f"{url}/ready") as reply:
                    if reply.status == 200:
                        return True
            await asyncio.sleep(0.2)
    return False


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a leftover child would disturb the next measurement
        await process.wait()


def cpu_seconds(pid: int) -> float:
    """Of a process and all its descendants, including those that have ended and been waited for."""
    root, total = psutil.Process(pid), 0.0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


async def idle_share(server: Server) -> float:
    """The share of one core that the server's processes use with no requests."""
    await asyncio.sleep(SETTLE_SECONDS)
    try:
        start, before = time.monotonic(), cpu_seconds(server.pid)
        await asyncio.sleep(IDLE_SECONDS)
        return (cpu_seconds(server.pid) - before) / (time.monotonic() - start)
    except psutil.NoSuchProcess:
        raise BatonError(f"The server at {server.url} ended while it was idle") from None
