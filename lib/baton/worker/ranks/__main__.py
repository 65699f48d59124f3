"""The process of a rank after the first. Its arguments are its two sockets."""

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
from baton.worker.ranks.messages import Change, Init, RankChannel, Ready, Step

if TYPE_CHECKING:
    from baton.worker.ranks.follower import RankFollower

log = logging.getLogger(__name__)


def _main(steps: socket.socket, door: socket.socket) -> NoReturn:
    loaded: Future[RankFollower] = Future()
    doorman = threading.Thread(target=_take_lines, args=[door, loaded], name="door", daemon=True)
    doorman.start()
    begin = (line := RankChannel[Init](steps, Init)).hear()
    settings = WorkerSettings.model_validate_json(begin.settings)
    configure_logging(settings.log_level, settings.log_format)
    from baton.worker.ranks import follower  # only now, so that it is tied to the first rank while torch is imported

    try:
        loaded.set_result(follower.RankFollower(begin, settings))
    except BatonError as error:
        line.say(Ready(refusal=f"{MODEL_REFUSED}: {error}"))
        doorman.join()  # or the first rank might see a broken collective before it reads why
    line.say(Ready(loaded.result().endpoint))
    tune_gc(ENGINE_GC_THRESHOLD)
    loaded.result().follow(RankChannel(steps, Step | Change))


def _take_lines(door: socket.socket, loaded: "Future[RankFollower]") -> NoReturn:
    def serve(line: int, *held: int) -> None:
        loaded.result().serve(socket.socket(fileno=line))
        for descriptor in held:
            os.close(descriptor)

    while descriptors := socket.recv_fds(door, 1, 2)[1]:
        threading.Thread(target=serve, args=descriptors, name="line", daemon=True).start()
    os._exit(0)


def _end(cause: BaseException | None) -> NoReturn:
    if not isinstance(cause, (EOFError, ConnectionError)):  # which say that the first rank has gone
        log.critical("This rank has failed: %s", cause, exc_info=cause)
    os._exit(1)


threading.excepthook = lambda failure: _end(failure.exc_value)
try:
    _main(*(socket.socket(fileno=int(each)) for each in sys.argv[1:]))
except BaseException as error:
    _end(error)
