"""The process that holds the model. Its front starts it, with one end of a socket pair as its only argument."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn, Protocol

from baton.core.admin import Inspect
from baton.core.errors import MODEL_REFUSED, BatonError
from baton.core.families import is_encoder
from baton.core.framing import FrameReader
from baton.core.garbage import IN_AN_ENGINE, collect_rarely
from baton.core.logs import configure_logging
from baton.core.settings import WorkerSettings
from baton.core.spec import Role, is_in_redis
from baton.store.source import is_folder
from baton.worker.channel import Answer, Ask, Command, Downloading, Probe, Pulse, Start, Started
from baton.worker.pins import commit_in_file
from baton.worker.role import MakeRole
from baton.worker.steward import Holder, Steward
from baton.worker.uplink import Uplink, crash


class Work(Holder, Protocol):
    """A loaded model, and the loop that runs it."""

    started: Started

    def run(self) -> NoReturn: ...

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None: ...

    def overdue(self) -> bool: ...

    def obey(self, command: Command) -> None: ...


def run_engine(make_role: MakeRole, name: Role) -> NoReturn:
    front = Uplink()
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
        collect_rarely(IN_AN_ENGINE)
        work.run()
    except (EOFError, ConnectionError):
        os._exit(0)  # The front has gone.
    except BaseException as error:
        crash(error)


def _load(settings: WorkerSettings, token: str | None, make_role: MakeRole, name: Role, front: Uplink) -> Work:
    # Left to spin after the sampler, torch's threads would take the cores from those of the native kernels.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imported this late so that the process is tied to its front throughout the seconds that torch takes.
    from baton.engine.startup import open_model
    from baton.worker.encoding import Encoding
    from baton.worker.generating import Generating

    try:
        front.send(Downloading(not is_folder(settings.model)))
        checkpoint = open_model(settings)
        front.send(Downloading(is_in_redis(settings.model)))
        if is_encoder(checkpoint.config):
            return Encoding(settings, checkpoint, name, front)
        work = Generating(settings, checkpoint, token, name, front)
    except BatonError as error:
        raise BatonError(f"{MODEL_REFUSED}: {error}") from None
    work.take_role(make_role)
    return work


def _read_commands(front: Uplink, settings: WorkerSettings, loaded: Future[Work]) -> None:
    commands = FrameReader[Command | Ask | Probe](Command | Ask | Probe)
    steward = None

    def answer(steward: Steward, ask: Ask) -> None:
        front.send(Answer(ask.number, steward.do(ask.errand)))

    try:
        while True:
            command, work = commands.receive(front.socket), loaded.result()
            steward = steward or Steward(settings, work, work.started.card)
            match command:
                case Probe():
                    front.send(Pulse(work.overdue()))
                case Ask(errand=Inspect()):  # which may read all of the weights, while the engine goes on
                    threading.Thread(target=answer, args=[steward, command], name="inspect", daemon=True).start()
                case Ask():
                    work.call_soon(answer, steward, command)
                case _:
                    work.call_soon(work.obey, command)
    except (EOFError, ConnectionError):
        os._exit(0)
