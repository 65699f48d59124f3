"""A router and its workers on loopback: restarted on their ports when they die, listened to, and measured."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, TextIO

import msgspec
import psutil

from baton.config.spec import ROLES, Role
from baton.utils.errors import BatonError
from baton_cli.local.parent_watch import PIPE_VARIABLE
from benchmarks.chaos.record import Admission, Part, ProcessRecord, Run, Sample
from benchmarks.loadgen.client import Client, connect

# Small, so that they are soon touched throughout, and hold too few of the prompts to make reading them free.
KV_TOKENS = {"prefill": 1536, "decode": 3072}
DECODE_SLOTS = 3  # too few for the clients, so that some streams are lent to prefill workers
FIRST_TOKEN_MS = 1000  # which a burst of prompts misses, so that those streams move back
START_SECONDS = 300
ORPHAN_SECONDS = 10  # for an engine to follow its frontend
SAMPLE_SECONDS = 1
STREAM_NAME = "chaos"
MODEL_NAME = "model"

_JOB = rf"{STREAM_NAME}(?P<stream>\d+)-\w+"
_ADMITTED = re.compile(rf"Job {_JOB}\.(?P<attempt>\d+): Admitted\(cached_tokens=(?P<cached>\d+)")
_HANDED_OVER = re.compile(rf"Job {_JOB}\.(?P<attempt>\d+): KVTransferred\(transport='nixl', bytes=(?P<bytes>\d+)")
_RESUMED = re.compile(rf"INFO {_JOB} .*resumed after (?P<causes>[\w, ]+?) \|")
_READY = re.compile(r"INFO (Ready|Listening) on ")
_EXPECTED_EXIT = "KV pages are quarantined for a peer that is silent"


def _reserve_port() -> socket.socket:
    """Bound but not listening: nobody else is given the port, and connections are refused while its server is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


@dataclass
class Server:
    name: str
    role: Role | None  # None for the router
    ports: list[int]  # for HTTP and for rooms
    incarnation: int = -1
    processes: list[psutil.Process] = field(default_factory=list)  # the frontend, and once it is ready the engine
    ready_at: float | None = None
    frozen: bool = False
    doomed: bool = False

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.ports[0]}"

    @property
    def healthy(self) -> bool:
        return self.ready_at is not None and not self.frozen and not self.doomed

    def signal(self, number: signal.Signals, part: Part = "worker") -> None:
        for process in {"worker": self.processes, "frontend": self.processes[:1], "engine": self.processes[1:]}[part]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Pool:
    def __init__(self, run: Run, log: TextIO, ports: Callable[[], list[int]]) -> None:
        self.workers = {role: [Server(f"{role}-{slot}", role, ports()) for slot in range(2)] for role in ROLES}
        self.router = Server("router", None, ports())
        self.servers = [*self.workers["prefill"], *self.workers["decode"], self.router]
        self.client: Client
        self.sampling = True
        self._run = run
        self._log = log
        self._token = secrets.token_hex(16)

    def note(self, source: str, line: str) -> None:
        print(f"{time.monotonic():.3f} {source:<13} | {line}", file=self._log, flush=True)

    async def statuses(self) -> list[dict[str, Any]]:
        return list(msgspec.json.decode(await self.client.get("/workers")))

    async def until_all_ready(self) -> None:
        """Every worker is up, and the router knows it."""
        await until(lambda: all(server.healthy for server in self.servers), "The pool did not become whole")
        deadline = time.monotonic() + START_SECONDS
        while sum(status["ready"] for status in await self.statuses()) < len(self.servers) - 1:
            if time.monotonic() > deadline:
                raise BatonError("The router does not see every worker as ready")
            await asyncio.sleep(0.1)

    async def keep(self, server: Server) -> None:
        """It ends only by raising, when a server cannot start or the router has died."""
        while True:
            incarnation = ProcessRecord(f"{server.name}#{len(self._run.incarnations)}", server.role or "router")
            server.incarnation, server.doomed = len(self._run.incarnations), False
            self._run.incarnations.append(incarnation)
            try:
                status = await self._live(server, incarnation)
                if server.ready_at is None or not server.role:
                    raise BatonError(f"{incarnation.name} ended with status {status}")
            finally:
                server.ready_at = None
            if not server.doomed:
                incarnation.crash = f"it ended by itself with status {status}"

    async def _live(self, server: Server, incarnation: ProcessRecord) -> int:
        theirs, ours = os.pipe()  # so that the servers end even if this process is killed
        with open(ours, "wb"), open(theirs, "rb"):
            frontend = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "baton_cli", incarnation.role),
                env=self._environment(server) | {PIPE_VARIABLE: str(theirs)},
                pass_fds=[theirs],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                process_group=0,
            )
            server.processes = [psutil.Process(frontend.pid)]
            assert frontend.stdout
            # The engine shares this pipe, so its end means that both processes are gone.
            listening = asyncio.create_task(self._listen(server, incarnation, frontend.stdout))
            try:
                while frontend.returncode is None:
                    await asyncio.wait([listening], timeout=SAMPLE_SECONDS)
                    if listening.done():
                        listening.result()
                        break
                    if self.sampling:
                        _sample(server, incarnation)
                if not (await asyncio.wait([listening], timeout=ORPHAN_SECONDS))[0]:
                    incarnation.crash = "its engine outlived its frontend"
                elif frontend.returncode is None:
                    await frontend.wait()
            finally:
                server.signal(signal.SIGKILL)
                await asyncio.wait([listening], timeout=ORPHAN_SECONDS)
                status = await frontend.wait()
            return status

    def _environment(self, server: Server) -> dict[str, str]:
        settings: dict[str, object] = {"host": "127.0.0.1", "port": server.ports[0], "pool_token": self._token}
        if server.role:
            settings |= {"model": self._run.model, "model_name": MODEL_NAME, "dtype": "float32", "threads": 1}
            settings |= {"transport": "nixl", "bootstrap_port": server.ports[1], "log_level": "debug"}
            settings |= {"kv_cache_tokens": KV_TOKENS[server.role], "speculative_tokens": 0}
            settings |= {"max_requests": DECODE_SLOTS} if server.role == "decode" else {}
        else:
            settings |= {role: ",".join(each.url for each in workers) for role, workers in self.workers.items()}
            settings |= {"disaggregate": "auto", "first_token_ms": FIRST_TOKEN_MS, "log_level": "info"}
        variables = {f"BATON_{name.upper()}": str(value) for name, value in settings.items()}
        return {**os.environ, "UCX_NET_DEVICES": "lo", **variables}

    async def _listen(self, server: Server, incarnation: ProcessRecord, output: asyncio.StreamReader) -> None:
        async for data in output:
            line, now = data.decode(errors="replace").rstrip(), time.monotonic()
            self.note(incarnation.name, line)
            if found := _ADMITTED.search(line) or _HANDED_OVER.search(line) or _RESUMED.search(line):
                self._trace(found, server, now)
            elif _READY.search(line):
                server.processes += server.processes[0].children()
                server.ready_at = now
            elif _EXPECTED_EXIT in line:
                server.doomed = True

    def _trace(self, found: re.Match[str], server: Server, now: float) -> None:
        stream = self._run.streams[int(found["stream"])]
        if found.re is _RESUMED:
            stream.resumptions = [cause for cause in found["causes"].split(", ") if cause != "move"]
        elif found.re is _ADMITTED:
            stream.admissions.append(Admission(now, int(found["attempt"]), server.incarnation, int(found["cached"])))
        elif server.role == "decode":
            stream.moved_bytes = int(found["bytes"])
            for admission in stream.admissions:
                if admission.attempt == int(found["attempt"]):
                    admission.handed_over = now


def _sample(server: Server, incarnation: ProcessRecord) -> None:
    if server.ready_at is not None and not server.doomed:
        with contextlib.suppress(psutil.Error):
            resident = sum(process.memory_info().rss for process in server.processes)
            descriptors = sum(process.num_fds() for process in server.processes)
            incarnation.samples.append(Sample(time.monotonic() - server.ready_at, resident, descriptors))


async def until(check: Callable[[], object], complaint: str | None = None, seconds: float = START_SECONDS) -> None:
    """Without a `complaint`, running out of time is no error."""
    deadline = time.monotonic() + seconds
    while not check() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    if complaint and not check():
        raise BatonError(f"{complaint} within {seconds:g} s")


@contextlib.asynccontextmanager
async def running(run: Run, log: TextIO) -> AsyncIterator[Pool]:
    """What the servers do is written into `run`."""
    with contextlib.ExitStack() as held:
        pool = Pool(run, log, lambda: [held.enter_context(_reserve_port()).getsockname()[1] for _ in range(2)])
        try:
            async with asyncio.TaskGroup() as group, connect(pool.router.url, MODEL_NAME) as pool.client:
                supervisors = [group.create_task(pool.keep(server)) for server in pool.servers]
                await pool.until_all_ready()
                yield pool
                for supervisor in supervisors:
                    supervisor.cancel()
        except* BatonError as errors:
            raise BatonError(f"{errors.exceptions[0]}. The servers' log is {log.name}") from None
