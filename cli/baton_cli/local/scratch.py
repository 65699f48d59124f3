"""A temporary folder that goes with this process, however that ends."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A shell removes it when its input ends, and the kernel closes that pipe even after SIGKILL."""
    folder = mkdtemp(prefix="baton-")
    command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; exec rm -rf -- "$0"', folder]
    quiet: dict[str, Any] = {
        "stdout": subprocess.DEVNULL,
        "stderr": subprocess.DEVNULL,
        "env": {"PATH": os.environ.get("PATH", os.defpath)},
    }
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet):
        yield Path(folder)
