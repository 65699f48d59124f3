"""Starts servers on loopback, stops them, and measures what they use."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from baton.config.spec import API_VERSION, KIND
from baton.utils.errors import BatonError
from benchmarks.loadgen.client import Client, connect

BATON = str(Path(sys.executable).with_name("baton"))
START_SECONDS = 600  # a first start downloads the model
STOP_SECONDS = 30
SETTLE_SECONDS = 2.0
IDLE_SECONDS = 10.0
QUEUE_SECONDS = 600  # on a slow processor, a batch's last prompt waits longer than the default allows
PAIR_KV_TOKENS = 16384  # stated, because two workers may share one GPU


@dataclass(frozen=True)
class Server:
    client: Client
    pid: int


@contextlib.asynccontextmanager
async def launch(command: Sequence[str], environment: Mapping[str, str] | None = None) -> AsyncIterator[Server]:
    """Run `command --port N` until the block ends. Its output is shown only if it fails to start."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log:
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                "--port",
                str(port),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(environment or {})},
                process_group=0,
            )
        except OSError as error:
            raise BatonError(f"Cannot run {command[0]}: {error.strerror}") from None
        try:
            if not await _becomes_ready(url, process):
                log.seek(0)
                output = log.read()[-4000:].decode(errors="replace")
                raise BatonError(f"`{shlex.join(command)}` did not become ready:\n{output}")
            async with connect(url, None) as client:
                yield Server(client, process.pid)
        finally:
            await _stop(process)


def serve(model: str, **settings: object) -> contextlib.AbstractAsyncContextManager[Server]:
    """`baton serve`, with speculation off unless `settings` turn it on."""
    variables = {
        f"BATON_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
        for name, value in settings.items()
    }
    return launch([BATON, "serve", model], {"BATON_SPECULATIVE_TOKENS": "0"} | variables)


def pair(
    model: str, disaggregate: str, environment: Mapping[str, str] | None = None, /, **spec: object
) -> contextlib.AbstractAsyncContextManager[Server]:
    """One prefill and one decode worker."""
    role = {"replicas": 1, "engine": {"kvCacheTokens": PAIR_KV_TOKENS}}
    routing = {"disaggregate": disaggregate, "queueTimeoutSeconds": QUEUE_SECONDS}
    spec |= {"model": {"source": model}, "prefill": role, "decode": role, "routing": routing}
    return up(spec, 2, environment)


@contextlib.asynccontextmanager
async def up(
    spec: Mapping[str, object], size: int, environment: Mapping[str, str] | None = None
) -> AsyncIterator[Server]:
    """`baton up`, once all of its `size` workers are ready."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as manifest:
        json.dump({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": "bench"}, "spec": spec}, manifest)
        manifest.flush()
        variables = {"BATON_SPECULATIVE_TOKENS": "0", **(environment or {})}
        async with launch([BATON, "up", "-f", manifest.name], variables) as server:
            deadline = time.monotonic() + START_SECONDS
            while sum(worker["ready"] for worker in await workers(server)) < size:
                if time.monotonic() > deadline:
                    raise BatonError("Only some of the pool's workers became ready")
                await asyncio.sleep(0.05)
            yield server


async def workers(server: Server) -> list[dict[str, Any]]:
    return list(json.loads(await server.client.get("/workers")))


async def _becomes_ready(url: str, process: asyncio.subprocess.Process) -> bool:
    deadline = time.monotonic() + START_SECONDS
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=5)) as http:
        while process.returncode is None and time.monotonic() < deadline:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with http.get(f"{url}/ready") as reply:
                    if reply.status == 200:
                        return True
            await asyncio.sleep(0.05)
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
        raise BatonError(f"The server at {server.client.url} ended while it was idle") from None


def worker_pid(server: Server, role: str) -> int:
    return next(child.pid for child in psutil.Process(server.pid).children() if child.cmdline()[-1] == role)


def proportional_bytes(pid: int) -> int:
    """Of a process and its descendants, with each shared page divided among the processes that map it (PSS)."""
    root = psutil.Process(pid)
    return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)])


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants: each one's private pages (USS), and each file's shared pages once.

    PSS would charge a worker only half of torch's code whenever a second worker runs.
    """
    root, private = psutil.Process(pid), 0
    shared: dict[str, int] = defaultdict(int)
    for process in [root, *root.children(recursive=True)]:
        for mapped in process.memory_maps():
            private += mapped.private_clean + mapped.private_dirty
            shared[mapped.path] = max(shared[mapped.path], mapped.shared_clean + mapped.shared_dirty)
    return private + sum(shared.values())
