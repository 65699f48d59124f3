"""The entry point of the `baton` command."""

import os
import signal
import sys


def main() -> None:
    # The kernel drops a signal for which a container's first process has no handler. So this comes before the imports,
    # which take seconds on a busy node. A server replaces the handler when it has something to drain.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    from baton.telemetry.logs import flush_logs
    from baton.utils.errors import BatonError
    from baton_cli.commands import app

    try:
        app()
    except BatonError as error:
        flush_logs()  # The operator reads the cause from the last line.
        sys.exit(f"baton: {error}")
