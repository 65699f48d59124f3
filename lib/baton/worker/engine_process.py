"""The process that holds the model. Its front starts it, with one end of a socket pair as its only argument."""

import logging
import os
import socket
import sys
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from baton.core.errors import MODEL_REFUSED, BatonError
from baton.core.framing import FrameReader, frame
from baton.core.garbage import IN_AN_ENGINE, collect_rarely
from baton.core.hashing import page_key, root_hash
from baton.core.job import Event
from baton.core.logs import configure_logging
from baton.core.settings import WorkerSettings
from baton.core.spec import Role as RoleName
from baton.core.wire import Load
from baton.engine.adapters.slots import SlotGate
from baton.engine.grammars import Grammars
from baton.engine.loop import Engine
from baton.engine.pacing import first_pace
from baton.engine.pages import PagePool
from baton.engine.scheduler import Limits, Scheduler
from baton.engine.tiers.tiers import Tiers
from baton.worker.adapters import AdaptedRole, Library
from baton.worker.channel import (
    AdapterReport,
    CloseRooms,
    Command,
    Downloading,
    EndChoice,
    Message,
    Probe,
    Pulse,
    Report,
    SlotReport,
    Start,
    Started,
    StartFailed,
    Submit,
    TierReport,
)
from baton.worker.ranks.leader import Ranks
from baton.worker.role import MakeRole, Role
from baton.worker.tiered import TieredRole
from baton.worker.vocabulary import grammar_tokenizer

if TYPE_CHECKING:
    from baton.engine.runner import Runner

log = logging.getLogger(__name__)


class _Front:
    """The way to the other process. Any thread may send."""

    def __init__(self) -> None:
        self.socket = socket.socket(fileno=int(sys.argv[1]))
        self._sending = threading.Lock()
        self._cache: dict[int, bool] = {}

    def send(self, message: Message) -> None:
        with self._sending:
            self.socket.sendall(frame(message))

    def give_up(self, error: BatonError) -> NoReturn:
        self.send(StartFailed(str(error)))
        os._exit(1)

    def note_page(self, name: bytes, cached: bool) -> None:
        """Like `report`, on the engine's thread only."""
        self._cache[page_key(name)] = cached

    def report(self, events: list[tuple[str, Event]], load: Load) -> None:
        self.send(Report(events, load, self._cache))
        self._cache.clear()


def run_engine(make_role: MakeRole, name: RoleName) -> NoReturn:
    front = _Front()
    threading.excepthook = lambda failure: _crash(failure.exc_value)
    try:
        start = FrameReader[Start](Start).receive(front.socket)
        settings = WorkerSettings.model_validate_json(start.settings)
        configure_logging(settings.log_level)
        loaded: Future[tuple[Engine, Role]] = Future()
        threading.Thread(target=_read_commands, args=[front, loaded], name="front", daemon=True).start()
        try:
            engine, role = _load(settings, start.pool_token, make_role, name, front)
        except BatonError as error:
            front.give_up(error)
        loaded.set_result((engine, role))
        collect_rarely(IN_AN_ENGINE)
        engine.run(role)
    except (EOFError, ConnectionError):
        os._exit(0)  # The front has gone.
    except BaseException as error:
        _crash(error)


def _load(
    settings: WorkerSettings, token: str | None, make_role: MakeRole, name: RoleName, front: _Front
) -> tuple[Engine, Role]:
    # Left to spin after the sampler, torch's threads would take the cores from those of the native kernels.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Imported this late so that the process is tied to its front throughout the seconds that torch takes.
    from baton.engine.startup import start
    from baton.worker.membership import join_pool

    ranks = Ranks()
    start_ranks = partial(ranks.start, settings, name == "decode" if token else None, front.give_up)
    try:
        card, runner = start(settings, lambda active: front.send(Downloading(active)), start_ranks)
    except BatonError as error:
        raise BatonError(f"{MODEL_REFUSED}: {error}") from None
    layout, batch_tokens, steps = runner.layout, runner.max_batch_tokens, ranks.lead(runner)
    requests = min(settings.max_requests, batch_tokens)
    limits = Limits(layout.page_size, card.context_tokens, batch_tokens, requests, settings.speculative_tokens)
    root = root_hash(card.fingerprint, layout)
    pool = PagePool(runner.pages, settings.prefix_cache, front.note_page if token else None)
    scheduler = Scheduler(pool, limits, root)
    scheduler.pace = first_pace(steps, layout.page_size, min(batch_tokens, card.context_tokens))
    engine = Engine(scheduler, steps, front.report, overlap=runner.pool.is_cuda)
    scheduler.guides = Grammars(engine, partial(grammar_tokenizer, card), card.vocab_size)
    membership = join_pool(settings, token, card, runner, ranks, name == "decode", _crash) if token else None
    role, bootstrap_port = make_role(engine, settings, membership)
    role = _with_adapters(role, settings, card.name, engine, runner, front)
    tiers = _open_tiers(settings, name, engine, runner, ranks)
    transport = membership.transport.name if membership else None
    named = root if settings.prefix_cache else b""
    front.send(Started(card, transport, bootstrap_port, limits, scheduler.pace.step_seconds, named))
    if tiers:
        tiers.start(lambda *news: front.send(TierReport(*news)))
        role = TieredRole(role, tiers)
    return engine, role


def _with_adapters(
    role: Role, settings: WorkerSettings, model_name: str, engine: Engine, runner: "Runner", front: _Front
) -> Role:
    from baton.engine.adapters.opening import open_adapter

    library = None
    if settings.adapters_file:
        read = partial(open_adapter, settings, runner)
        library = Library(Path(settings.adapters_file), model_name, read, lambda now: front.send(AdapterReport(now)))
        library.start()
        engine.scheduler.gates.append(partial(SlotGate, settings.max_adapters))
    role = AdaptedRole(role, engine, library)
    runner.adapters.find, runner.adapters.changed = role.find, lambda *news: front.send(SlotReport(*news))
    return role


def _open_tiers(
    settings: WorkerSettings, name: RoleName, engine: Engine, runner: "Runner", ranks: Ranks
) -> Tiers | None:
    from baton.engine.tiers.memory import PoolChunks
    from baton.engine.tiers.opening import open_tiers
    from baton.worker.ranks.chunks import RankChunks

    own = PoolChunks(runner.pool)
    return open_tiers(settings, name, engine, runner, RankChunks(own, ranks, runner.layout) if ranks else own)


def _read_commands(front: _Front, loaded: Future[tuple[Engine, Role]]) -> None:
    commands = FrameReader[Command | Probe](Command | Probe)
    try:
        while True:
            command = commands.receive(front.socket)
            engine, role = loaded.result()
            if isinstance(command, Probe):
                front.send(Pulse(engine.overdue()))
            else:
                engine.call_soon(_obey, role, command)
    except (EOFError, ConnectionError):
        os._exit(0)


def _obey(role: Role, command: Command) -> None:
    if isinstance(command, Submit):
        role.submit(command.dispatch)
    elif isinstance(command, EndChoice):
        role.end_choice(command.job_id, command.choice)
    elif isinstance(command, CloseRooms):
        role.close_rooms(command.rooms, command.failure, command.wait_seconds)
    else:
        role.close(command.job_id)


def _crash(cause: object) -> NoReturn:
    """After a fault in any thread, the page accounts cannot be trusted. A death is something that peers can handle."""
    log.critical("The engine has failed: %s", cause, exc_info=cause if isinstance(cause, BaseException) else None)
    os._exit(1)
