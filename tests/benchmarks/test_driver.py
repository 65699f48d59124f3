"""The driver against a scripted backend, and against a stand-in for the `baton` command."""

import asyncio
import sys
from collections import Counter

import psutil
import pytest

from baton.core.errors import BatonError, RequestError
from baton.core.job import Admitted, Tokens
from benchmarks import report, run, servers, workloads
from tests.api.scripted import ScriptedBackend, app_of, model_of, serving, until

# Answers every request in one chunk. Its child spins as `up`, and sleeps otherwise.
STAND_IN = """
import http.server, json, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body='{"data": [{"id": "model"}]}'):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        tokens = json.loads(self.rfile.read(int(self.headers["content-length"])))["max_tokens"]
        self.do_GET("data: %s\\n\\n" % json.dumps({"choices": [{}], "usage": {"completion_tokens": tokens}}))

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
def backend(smollm, monkeypatch):
    monkeypatch.setattr(workloads, "ARRIVAL_PAUSE_SECONDS", 0.1)
    backend = ScriptedBackend(model_of(smollm))
    backend.script = as_asked
    return backend


@pytest.fixture
async def url(backend):
    async with serving(app_of(backend)) as url:
        yield url


async def test_workloads_send_what_they_should(url, backend, capsys):
    await asyncio.to_thread(run.main, ["--url", f"{url}/v1", "--repeats", "2"])
    shapes = Counter((len(job.prompt), job.max_tokens) for job in backend.jobs)
    assert shapes == {(64, 4): 2, (512, 128): 2 * 17, (64, 4000): 2 * 4, (1536, 8): 2 * 3}
    assert all(job.sampling.temperature == 0 and not job.end_tokens for job in backend.jobs)
    assert len({tuple(job.prompt[:16]) for job in backend.jobs}) == len(backend.jobs)
    await until(lambda: backend.closed == len(backend.jobs))
    heading, _, _, _, *rows = capsys.readouterr().out.splitlines()
    assert report.processor() in heading
    assert [row.split()[1] for row in rows] == ["single"] * 2 + ["batch"] * 2 + ["mixed"] * 3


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
        await run.measure(url, None, ["single"], 1)


async def test_mixed_needs_its_streams_to_last(url, backend, monkeypatch):
    monkeypatch.setattr(workloads, "STREAM_OUT", 1)
    with pytest.raises(BatonError, match="ended before"):
        await run.measure(url, None, ["mixed"], 1)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_without_a_url_both_layouts_are_started_measured_and_stopped(tmp_path, monkeypatch):
    command = tmp_path / "baton"
    command.write_text(f"#!{sys.executable}{STAND_IN}")
    command.chmod(0o755)
    monkeypatch.setattr(servers, "BATON", str(command))
    monkeypatch.setattr(servers, "SETTLE_SECONDS", 0.3)
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0.7)
    samples = await run.measure_baton(run.MODEL, ["single"], 1)
    assert samples["idle baton up", "cpu_percent"] > samples["idle baton serve", "cpu_percent"]
    starts = [line.split() for line in (tmp_path / "baton.log").read_text().splitlines()]
    assert [arguments for _, *arguments in starts] == [["serve", run.MODEL, "--port"], ["up", "--port"]]
    await until(lambda: all(has_ended(int(child)) for child, *_ in starts))


async def test_failed_start_shows_the_servers_output():
    with pytest.raises(BatonError, match="\nNo such model"):
        async with servers.launch([sys.executable, "-c", "raise SystemExit('No such model')"]):
            pass
