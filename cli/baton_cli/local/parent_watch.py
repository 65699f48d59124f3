"""Ties child processes and temporary folders to their parent, through a pipe that closes when the parent dies."""

import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from baton.config.settings import ServerSettings
from baton.utils.sockets import listen

PIPE_VARIABLE = "_BATON_PARENT_PIPE_FD"
LISTENER_VARIABLE = "_BATON_LISTENER_FD"


def exit_with_supervisor() -> None:
    """Exit when the inherited pipe closes. Nothing is written to it, and the kernel closes it if the parent dies."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os._exit(0)

    if pipe := os.environ.pop(PIPE_VARIABLE, None):
        threading.Thread(target=wait, args=[int(pipe)], name="parent-watch", daemon=True).start()


def listener(settings: ServerSettings) -> socket.socket:
    if inherited := os.environ.pop(LISTENER_VARIABLE, None):
        return socket.socket(fileno=int(inherited))
    return listen(settings.host, settings.port)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that is removed even after SIGKILL, by a shell that waits for its input to close."""
    folder = mkdtemp(prefix="baton-")
    command = ["/bin/sh", "-c", 'trap "" HUP INT TERM; read -r _; exec rm -rf -- "$0"', folder]
    path, null = {"PATH": os.environ.get("PATH", os.defpath)}, subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, env=path, start_new_session=True):
        yield Path(folder)
