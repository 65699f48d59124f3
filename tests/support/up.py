"""`baton up`, run as a user runs it."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from benchmarks.harness.control_plane import free_ports
from tests.support.pool import eventually

BATON = [sys.executable, "-m", "baton_cli"]


def alive(processes):
    def running(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if running(process)]


class Up:
    def __init__(self, folder, arguments, baton, environment):
        (port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / "up.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*baton, "up", "--port", str(port), *map(str, arguments)],
                cwd=folder,
                env=os.environ | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text()

    def wait_for(self, text):
        eventually(lambda: text in self.log() or self.process.poll() is not None, 240)
        assert text in self.log()

    def curl(self):
        """The command that it prints once it is ready."""
        self.wait_for('"stream": true}')
        lines = self.log().splitlines()
        first = next(index for index, line in enumerate(lines) if line.startswith("  curl"))
        return "\n".join(lines[first : first + 2])

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)


@contextmanager
def baton_up(folder, *arguments, baton=BATON, **environment):
    up = Up(folder, arguments, baton, environment)
    try:
        yield up
    finally:
        up.process.terminate()
        up.process.wait(30)
        print(up.log())


def run_main_job(up):
    """Run the printed curl against the default pool, and see that its KV crossed."""
    command = up.curl().replace('"stream": true', '"stream": true, "temperature": 0, "max_tokens": 24')
    answer = subprocess.run(command, shell=True, capture_output=True, text=True, check=True, timeout=120).stdout
    assert " blue" in answer and answer.endswith("data: [DONE]\n\n")
    # 35 tokens of KV are three pages of 30 layers.
    up.wait_for(f"| {3 * 30 * 12288:,} bytes over {'nixl' if sys.platform == 'linux' else 'tcp'} |")
    up.wait_for("kernels native")
