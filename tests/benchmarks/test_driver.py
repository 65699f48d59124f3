"""The driver against a scripted backend, and against a stand-in for the `baton` command."""

import asyncio
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from baton.protocol.job import Admitted, Tokens
from baton.utils.errors import BatonError, RequestError
from baton_sim.planner.traces import TraceRequest
from benchmarks import run
from benchmarks.harness import servers
from benchmarks.loadgen import workloads
from benchmarks.loadgen.client import connect
from benchmarks.reporting import report
from benchmarks.suites import goodput
from tests.api.scripted import SILENCE, until

# Is ready, and lists a model. Its child spins as `up`, and sleeps otherwise.
STAND_IN = """
import http.server, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body='{"data": [{"id": "model"}]}'):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

wait = "while time.process_time() < 10: pass" if sys.argv[1] == "up" else "time.sleep(60)"
child = subprocess.Popen([sys.executable, "-Sc", "import time\\n" + wait])
with open(sys.argv[0] + ".log", "a") as log:
    print(child.pid, *sys.argv[1:-1], file=log)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


def as_asked(job):
    yield Admitted(0)
    for count in range(1, job.max_tokens + 1):
        yield 0 if job.max_tokens == workloads.TOKENS_OUT else 0.01
        yield Tokens([100], "length" if count == job.max_tokens else None)


@pytest.fixture
def backend(backend, monkeypatch):
    monkeypatch.setattr(workloads, "ARRIVAL_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(workloads, "UNDISTURBED_OUT", 4)
    backend.script = as_asked
    return backend


async def measure(url, workload):
    async with connect(url, None) as client:
        return await workloads.WORKLOADS[workload](client)


async def test_workloads_send_what_they_should(url, backend, capsys):
    await asyncio.to_thread(run.main, ["--url", f"{url}/v1", "--repeats", "2"])
    shapes = Counter((len(job.prompt), job.max_tokens) for job in backend.jobs)
    longer = sum(shapes.pop((tokens_in, 4000), 0) for tokens_in in range(65, 2000))  # mixed's streams, undisturbed
    assert longer == 2 * 4
    assert shapes == {(64, 4): 2, (512, 128): 2 * 17, (64, 4000): 2 * 4, (1536, 8): 2 * 3}
    assert all(job.sampling.temperature == 0 and not job.end_tokens for job in backend.jobs)
    assert len({tuple(job.prompt[:16]) for job in backend.jobs}) == len(backend.jobs)
    await until(lambda: backend.closed == len(backend.jobs))
    heading, _, _, _, *rows = capsys.readouterr().out.splitlines()
    assert report.processor() in heading
    assert [row.split()[1] for row in rows] == ["single"] * 3 + ["batch"] * 3 + ["mixed"] * 4


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([Admitted(0), Tokens([100], "length")], "usage reports 1"),
        ([Admitted(0), RequestError("worker_lost", "Gone")], "Gone"),
        ([RequestError("overloaded", "Busy")], "429"),
    ],
)
async def test_failed_or_short_answer_gives_no_figure(url, backend, steps, reason):
    backend.follows(*steps)
    with pytest.raises(BatonError, match=reason):
        await measure(url, "single")


async def test_mixed_needs_its_streams_to_last(url, backend, monkeypatch):
    monkeypatch.setattr(workloads, "STREAM_OUT", 1)
    with pytest.raises(BatonError, match="ended before"):
        await measure(url, "mixed")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_servers_children_are_measured_and_stopped_with_it(tmp_path, monkeypatch):
    (tmp_path / "baton").write_text(STAND_IN)
    monkeypatch.setattr(servers, "SETTLE_SECONDS", 0.3)
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0.7)
    shares = {}
    for command in "serve", "up":
        async with servers.launch([sys.executable, str(tmp_path / "baton"), command]) as server:
            shares[command] = await servers.idle_share(server)
    assert shares["up"] > shares["serve"]
    children = [int(line.split()[0]) for line in (tmp_path / "baton.log").read_text().splitlines()]
    await until(lambda: len(children) == 2 and all(map(has_ended, children)))


def test_memory_counts_no_page_twice():
    """100 MB that both processes share, and 50 MB that only the child has."""
    script = "import os; a = b'a' * 10**8\nif not os.fork(): b = b'b' * (5 * 10**7); print(flush=True)\nos.read(0, 1)"
    with subprocess.Popen([sys.executable, "-Sc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert 150e6 < servers.resident_bytes(process.pid) < 180e6


async def test_failed_and_unfinished_requests_miss_and_do_not_hold_up_the_rest(url, backend, monkeypatch):
    monkeypatch.setattr(goodput, "DRAIN_SECONDS", 1.5)
    scripts = {1: [Admitted(0), Tokens([100], None), SILENCE], 2: [RequestError("overloaded", "Busy")]}
    backend.script = lambda job: scripts.get(len(job.prompt)) or as_asked(job)
    async with connect(url, None) as client:
        latencies = await goodput.replay(client, [TraceRequest(size, size, 2) for size in (1, 2, 3, 4)], 1, rate=100)
    assert [found is not None for found in latencies] == [False, False, True, True]
    assert goodput.met_percent(latencies, goodput.Latency(1e9, 1e9)) == 50
    await until(lambda: backend.closed == 4)


async def test_failed_start_shows_the_servers_output():
    with pytest.raises(BatonError, match="\nNo such model"):
        async with servers.launch([sys.executable, "-c", "raise SystemExit('No such model')"]):
            pass
