"""The engine process of a prefill worker."""

from functools import partial

from baton.config.settings import WorkerSettings
from baton.engine.loop import CallQueue
from baton.engine.scheduler.scheduler import Scheduler
from baton.utils.sockets import listen
from baton.worker.core.connector import TransferContext
from baton.worker.core.main import run_engine
from baton_prefill.bootstrap_server import BootstrapServer
from baton_prefill.connector import PrefillConnector


def _open_connector(
    scheduler: Scheduler, inbox: CallQueue, settings: WorkerSettings, context: TransferContext | None
) -> tuple[PrefillConnector, int]:
    assert context
    listener = listen(settings.host, settings.bootstrap_port)
    connector = PrefillConnector(
        scheduler, inbox, context.identity.kv_spec, partial(BootstrapServer, context, listener)
    )
    return connector, listener.getsockname()[1]


run_engine(_open_connector, "prefill")
