"""The engine process of a decode worker."""

from functools import partial

from baton.config.settings import WorkerSettings
from baton.engine.loop import CallQueue
from baton.engine.scheduler.scheduler import Scheduler
from baton.worker.core.connector import TransferContext
from baton.worker.core.main import run_engine
from baton_decode.bootstrap_client import BootstrapClient
from baton_decode.connector import DecodeConnector


def _open_connector(
    scheduler: Scheduler, inbox: CallQueue, settings: WorkerSettings, context: TransferContext | None
) -> tuple[DecodeConnector, None]:
    return DecodeConnector(scheduler, inbox, partial(BootstrapClient, context) if context else None), None


run_engine(_open_connector, "decode")
