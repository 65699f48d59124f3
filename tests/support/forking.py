"""Starts the `baton` command from a process that has done its imports, which are nearly all that a start costs.

The servers are the real code in real processes.
"""

import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

from baton_cli.local.parent_watch import LISTENER_VARIABLE, PIPE_VARIABLE

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "baton.engine.loader",
        "baton.worker.core.encoder_core",
        "baton.worker.core.main",
        "baton.worker.core.startup",
        "baton.worker.frontend.server",
        "baton_cli.commands",
        "baton_router.server",
        "uvicorn.protocols.http.httptools_impl",
        "uvicorn.protocols.websockets.websockets_sansio_impl",
        "pytest",  # each child imports the main script again
    ]
)
_polling = threading.Lock()  # an exit status can be read only once, and each start looks at every child's


class ForkedCommand:
    """As much of Popen as the tests use. The child calls `prepare` first."""

    def __init__(self, command, environment, log, lifeline, listener, prepare):
        arguments = command, environment, log, lifeline, listener, prepare
        self._process = _context.Process(target=_run_command, args=arguments, daemon=True)
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    def wait(self, timeout=None):
        if self.poll() is None:
            multiprocessing.connection.wait([self._process.sentinel], timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("baton", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_command(command, environment, log, lifeline, listener, prepare):
    from baton.worker.frontend import engine_client
    from baton_cli.main import main

    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.environ.clear()
    os.environ.update(environment, **{PIPE_VARIABLE: str(lifeline.fileno()), LISTENER_VARIABLE: str(listener.detach())})
    engine_client.subprocess = SimpleNamespace(Popen=_ForkedEngine, DEVNULL=subprocess.DEVNULL)
    if prepare:
        prepare()
    sys.argv = ["baton", command]
    main()


class _ForkedEngine:
    """In place of the Popen with which a frontend runs its engine's module."""

    def __init__(self, command, pass_fds, **_):
        (kept,), self._status = pass_fds, None
        self._pid = os.fork()
        if not self._pid:
            try:
                os.setsid()
                os.closerange(3, kept)
                os.closerange(kept + 1, os.sysconf("SC_OPEN_MAX"))
                sys.argv = command[command.index("-m") + 1 :]
                runpy.run_module(sys.argv[0], run_name="__main__")
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)

    def kill(self):
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def wait(self):
        with suppress(ChildProcessError):  # it has been waited for
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return self._status
