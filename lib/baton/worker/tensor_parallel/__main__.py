"""A follower's process. Its arguments are the descriptors of its step socket and its control socket."""

import logging
import os
import socket
import sys
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, NoReturn

from baton.config.settings import WorkerSettings
from baton.telemetry.logs import configure_logging
from baton.utils.errors import MODEL_REFUSED, BatonError
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.worker.tensor_parallel.messages import ApplyMemoryState, ExecuteStep, InitRank, RankChannel, RankReady
from baton.worker.tensor_parallel.slow_paths import send_slow_paths

if TYPE_CHECKING:
    from baton.worker.tensor_parallel.follower import RankFollower

log = logging.getLogger(__name__)


def _main(steps: socket.socket, control: socket.socket) -> NoReturn:
    loaded: Future[RankFollower] = Future()
    acceptor = threading.Thread(target=_accept_channels, args=[control, loaded], name="control", daemon=True)
    acceptor.start()
    init = (channel := RankChannel[InitRank](steps, InitRank)).receive()
    settings = WorkerSettings.model_validate_json(init.settings)
    configure_logging(settings.log_level, settings.log_format)
    send_slow_paths(control)
    # torch takes seconds to import. By now this process exits if the leader does.
    from baton.worker.tensor_parallel import follower

    try:
        loaded.set_result(follower.RankFollower(init, settings))
    except BatonError as error:
        channel.send(RankReady(refusal=f"{MODEL_REFUSED}: {error}"))
        acceptor.join()  # Otherwise the leader might see a broken collective before it reads the reason.
    channel.send(RankReady(loaded.result().endpoint))
    tune_gc(ENGINE_GC_THRESHOLD)
    loaded.result().follow(RankChannel(steps, ExecuteStep | ApplyMemoryState))


def _accept_channels(control: socket.socket, loaded: "Future[RankFollower]") -> NoReturn:
    def serve(channel: int, *held: int) -> None:
        loaded.result().serve(socket.socket(fileno=channel))
        for descriptor in held:
            os.close(descriptor)

    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        threading.Thread(target=serve, args=descriptors, name="rpc", daemon=True).start()
    os._exit(0)


def _exit(cause: BaseException | None) -> NoReturn:
    if not isinstance(cause, (EOFError, ConnectionError)):  # These mean that the leader has exited.
        log.critical("This rank has failed: %s", cause, exc_info=cause)
    os._exit(1)


threading.excepthook = lambda failure: _exit(failure.exc_value)
try:
    _main(*(socket.socket(fileno=int(each)) for each in sys.argv[1:]))
except BaseException as error:
    _exit(error)
