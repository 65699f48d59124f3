"""The engine process, which holds the model. The frontend starts it with one end of a socket pair as its argument."""

import os
import threading
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NoReturn

from baton.config.hf_config import is_encoder
from baton.config.settings import WorkerSettings
from baton.config.spec import Role, is_in_redis
from baton.protocol.admin import InspectWeights
from baton.store.weights.source import is_folder
from baton.telemetry.logs import configure_logging
from baton.utils.errors import BatonError
from baton.utils.framing import FrameReader
from baton.utils.gc_tuning import ENGINE_GC_THRESHOLD, tune_gc
from baton.utils.slow_paths import watch_slow_paths
from baton.worker.core.admin import AdminHandler
from baton.worker.core.channel import FrontendChannel, crash, refusing_model
from baton.worker.core.connector import ConnectorFactory
from baton.worker.hub_revision_pins import with_pinned_commits
from baton.worker.ipc import (
    AdminCall,
    AdminReply,
    Command,
    DownloadStatus,
    HealthProbe,
    HealthReply,
    SlowPathReport,
    StartEngine,
)

if TYPE_CHECKING:
    from baton.store.weights.checkpoint import Checkpoint
    from baton.worker.core.encoder_core import EncoderWorker
    from baton.worker.core.startup import CausalLMWorker


def run_engine(make_connector: ConnectorFactory, role: Role) -> NoReturn:
    channel = FrontendChannel()
    threading.excepthook = lambda failure: crash(failure.exc_value)
    try:
        start = FrameReader[StartEngine](StartEngine).receive(channel.socket)
        settings = WorkerSettings.model_validate_json(start.settings)
        configure_logging(settings.log_level, settings.log_format)
        watch_slow_paths(lambda kind, detail: channel.send(SlowPathReport(kind, detail)))
        settings = with_pinned_commits(settings)
        loaded: Future[CausalLMWorker | EncoderWorker] = Future()
        threading.Thread(target=_read_commands, args=[channel, settings, loaded], name="commands", daemon=True).start()
        try:
            worker = _load(settings, role, channel, start.pool_token, make_connector)
        except BatonError as error:
            channel.exit_with(error)
        loaded.set_result(worker)
        channel.send(DownloadStatus(False))
        worker.engine.publish()  # A router needs the step cost as soon as the worker is ready.
        channel.send(worker.started)
        tune_gc(ENGINE_GC_THRESHOLD)
        worker.finish_startup()
        worker.engine.run()
    except (EOFError, ConnectionError):
        os._exit(0)  # The frontend has exited.
    except BaseException as error:
        crash(error)


def _load(
    settings: WorkerSettings, role: Role, channel: FrontendChannel, token: str | None, make_connector: ConnectorFactory
) -> "CausalLMWorker | EncoderWorker":
    # Otherwise torch's threads would spin after the sampler, and take the cores from the native kernels' threads.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # torch takes seconds to import. By now a thread watches the socket, so this process exits if its frontend does.
    from baton.engine.loader import open_model
    from baton.worker.core.encoder_core import EncoderWorker
    from baton.worker.core.startup import CausalLMWorker

    with refusing_model():
        channel.send(DownloadStatus(not is_folder(settings.model)))
        checkpoint = open_model(settings, before_download=partial(_check, settings))
        channel.send(DownloadStatus(is_in_redis(settings.model)))
        if is_encoder(checkpoint.config):
            return EncoderWorker(settings, checkpoint, role, channel)
    return CausalLMWorker(settings, checkpoint, role, channel, token, make_connector)


def _check(settings: WorkerSettings, checkpoint: "Checkpoint") -> None:
    from baton.worker.model_check import require_servable  # Only a worker that downloads pays for the API's imports.

    require_servable(settings, checkpoint)


def _read_commands(
    channel: FrontendChannel, settings: WorkerSettings, loaded: "Future[CausalLMWorker | EncoderWorker]"
) -> None:
    commands = FrameReader[Command | AdminCall | HealthProbe](Command | AdminCall | HealthProbe)
    admin = None

    def reply(admin: AdminHandler, call: AdminCall) -> None:
        channel.send(AdminReply(call.number, admin.handle(call.request)))

    try:
        while True:
            command, worker = commands.receive(channel.socket), loaded.result()
            engine = worker.engine
            admin = admin or AdminHandler(settings, worker.started.card, engine, worker)
            match command:
                case HealthProbe():
                    channel.send(HealthReply(engine.overdue()))
                case AdminCall(request=InspectWeights()):  # It may read all the weights, so it must not hold up steps.
                    threading.Thread(target=reply, args=[admin, command], name="inspect", daemon=True).start()
                case AdminCall():
                    engine.inbox.call_soon(reply, admin, command)
                case _:
                    engine.inbox.call_soon(engine.handle, command)
    except (EOFError, ConnectionError):
        os._exit(0)
