"""The engine process of a decode worker."""

from functools import partial

from baton.core.settings import WorkerSettings
from baton.engine.loop import Engine
from baton.worker.engine_process import run_engine
from baton.worker.role import Membership
from baton_decode.role import DecodeRole
from baton_decode.room_client import RoomClient


def _make_role(engine: Engine, settings: WorkerSettings, membership: Membership | None) -> tuple[DecodeRole, None]:
    return DecodeRole(engine, partial(RoomClient, membership) if membership else None), None


run_engine(_make_role, "decode")
