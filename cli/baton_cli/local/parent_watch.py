"""What a process inherits from `baton up`: its listening socket, and a pipe whose end means that it must exit too."""

import os
import socket
import threading

from baton.config.settings import ServerSettings
from baton.utils.sockets import listen

PIPE_VARIABLE = "_BATON_LIFELINE_FD"
LISTENER_VARIABLE = "_BATON_LISTENER_FD"


def exit_with_supervisor() -> None:
    """Nothing is ever written to the pipe, and the kernel closes it however the supervisor dies."""

    def wait(pipe: int) -> None:
        os.read(pipe, 1)
        os._exit(0)

    if pipe := os.environ.pop(PIPE_VARIABLE, None):
        threading.Thread(target=wait, args=[int(pipe)], name="lifeline", daemon=True).start()


def listener(settings: ServerSettings) -> socket.socket:
    if inherited := os.environ.pop(LISTENER_VARIABLE, None):
        return socket.socket(fileno=int(inherited))
    return listen(settings.host, settings.port)
