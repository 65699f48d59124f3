"""The process that holds the model. Its front starts it, with one end of a socket pair as its only argument."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn, Protocol

from baton.config.hf_config import is_encoder
from baton.config.settings import WorkerSettings
from baton.config.spec import Role, is_in_redis
from baton.protocol.admin import InspectWeights
from baton.store.weights.source import is_folder
from baton.telemetry.logs import configure_logging
from baton.utils.errors import MODEL_REFUSED, BatonError
from baton.utils.framing import FrameReader
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.worker.commit_pins import commit_in_file
from baton.worker.core.admin import AdminHandler, AdminTarget
from baton.worker.core.channel import FrontendChannel, crash
from baton.worker.core.connector import MakeRole
from baton.worker.ipc import AdminCall, AdminReply, Command, Downloading, HealthProbe, HealthReply, Start, Started


class Work(AdminTarget, Protocol):
    """A loaded model, and the loop that runs it."""

    started: Started

    def run(self) -> NoReturn: ...

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None: ...

    def overdue(self) -> bool: ...

    def obey(self, command: Command) -> None: ...


def run_engine(make_role: MakeRole, name: Role) -> NoReturn:
    front = FrontendChannel()
    threading.excepthook = lambda failure: crash(failure.exc_value)
    try:
        start = FrameReader[Start](Start).receive(front.socket)
        settings = WorkerSettings.model_validate_json(start.settings)
        configure_logging(settings.log_level, settings.log_format)
        if commit := commit_in_file(settings):
            settings = settings.model_copy(update={"model_revision": commit})
        loaded: Future[Work] = Future()
        threading.Thread(target=_read_commands, args=[front, settings, loaded], name="front", daemon=True).start()
        try:
            work = _load(settings, start.pool_token, make_role, name, front)
        except BatonError as error:
            front.give_up(error)
        loaded.set_result(work)
        front.send(Downloading(False))
        front.send(work.started)
        tune_gc(ENGINE_GC_THRESHOLD)
        work.run()
    except (EOFError, ConnectionError):
        os._exit(0)  # The front has gone.
    except BaseException as error:
        crash(error)


def _load(settings: WorkerSettings, token: str | None, make_role: MakeRole, name: Role, front: FrontendChannel) -> Work:
    # Left to spin after the sampler, torch's threads would take the cores from those of the native kernels.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imported this late so that the process is tied to its front throughout the seconds that torch takes.
    from baton.engine.loader import open_model
    from baton.worker.core.encoder_core import EncoderCore
    from baton.worker.core.engine_core import EngineCore

    try:
        front.send(Downloading(not is_folder(settings.model)))
        checkpoint = open_model(settings)
        front.send(Downloading(is_in_redis(settings.model)))
        if is_encoder(checkpoint.config):
            return EncoderCore(settings, checkpoint, name, front)
        work = EngineCore(settings, checkpoint, token, name, front)
    except BatonError as error:
        raise BatonError(f"{MODEL_REFUSED}: {error}") from None
    work.take_role(make_role)
    return work


def _read_commands(front: FrontendChannel, settings: WorkerSettings, loaded: Future[Work]) -> None:
    commands = FrameReader[Command | AdminCall | HealthProbe](Command | AdminCall | HealthProbe)
    steward = None

    def answer(steward: AdminHandler, ask: AdminCall) -> None:
        front.send(AdminReply(ask.number, steward.do(ask.errand)))

    try:
        while True:
            command, work = commands.receive(front.socket), loaded.result()
            steward = steward or AdminHandler(settings, work, work.started.card)
            match command:
                case HealthProbe():
                    front.send(HealthReply(work.overdue()))
                case AdminCall(errand=InspectWeights()):  # which may read all of the weights, while the engine goes on
                    threading.Thread(target=answer, args=[steward, command], name="inspect", daemon=True).start()
                case AdminCall():
                    work.call_soon(answer, steward, command)
                case _:
                    work.call_soon(work.obey, command)
    except (EOFError, ConnectionError):
        os._exit(0)
