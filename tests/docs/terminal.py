"""A shell into which a reader pastes the manual's blocks. Only the ports differ from what is printed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.harness.control_plane import free_ports
from tests.docs.manual import commands
from tests.support.waiting import eventually

# A reader leaves these running, and goes on in another terminal once the path answers.
_SERVERS = {r"(\w+=\S+ )*baton (up|serve)\b": "/ready", r"python -m sglang_router": "/readiness"}
_START = """
set -e
curl() { command curl --fail --silent --show-error --noproxy '*' "$@"; }
await() { until command curl --fail --silent --noproxy '*' -o /dev/null "$1"; do kill -0 $!; sleep 0.2; done; }
"""


class Terminal:
    def __init__(self, shell, log, ports):
        self._shell, self._log, self._ports = shell, log, ports

    def paste(self, language, text):
        """Waits for the block to end, and returns what it has printed."""
        lines = commands(text) if language == "sh" else []
        if any(re.match(server, line) for server in _SERVERS for line in lines):
            self._ports |= dict(zip((8000, 8001, 8002, 8998), free_ports(4), strict=True))
        script = "\n".join(map(_in_background, lines)) if language == "sh" else f"python - <<'END'\n{text}END"
        script = f"export BATON_PORT=8000 BATON_BOOTSTRAP_PORT=8998\n{script}"
        script = re.sub(
            rf"\b({'|'.join(map(str, self._ports))})\b", lambda port: str(self._ports[int(port[0])]), script
        )
        before, done = len(self.printed()), self._log.with_suffix(".done")
        self._shell.stdin.write(f"{{\n{script}\n}} < /dev/null\ntouch '{done}'\n")
        self._shell.stdin.flush()
        eventually(lambda: done.exists() or self._shell.poll() is not None, 280)
        assert done.exists(), f"This failed:\n{text}"
        done.unlink()
        return self.printed()[before:]

    def printed(self):
        return self._log.read_text()


def _in_background(line):
    path = next((path for server, path in _SERVERS.items() if re.match(server, line)), None)
    return f"{line} &\nawait http://127.0.0.1:8000{path}" if path else line


@contextmanager
def terminal(folder, ports, environment=os.environ):
    """`ports` maps those of the manual to those of servers that are already running."""
    log, path = folder / "terminal.log", f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            cwd=folder,
            env={**environment, "PATH": path},
            process_group=0,
        )
    try:
        shell.stdin.write(_START)
        yield Terminal(shell, log, {8000: 0} | ports)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.communicate()
        print(log.read_text())
