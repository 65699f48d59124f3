"""The engine process of a decode worker."""

from functools import partial

from baton.config.settings import WorkerSettings
from baton.engine.loop import Engine
from baton.worker.core.connector import TransferContext
from baton.worker.core.main import run_engine
from baton_decode.connector import DecodeConnector
from baton_decode.room_client import RoomClient


def _make_role(
    engine: Engine, settings: WorkerSettings, membership: TransferContext | None
) -> tuple[DecodeConnector, None]:
    return DecodeConnector(engine, partial(RoomClient, membership) if membership else None), None


run_engine(_make_role, "decode")
