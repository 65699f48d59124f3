"""The engine process of a prefill worker."""

from functools import partial

from baton.config.settings import WorkerSettings
from baton.engine.loop import Engine
from baton.utils.sockets import listen
from baton.worker.core.connector import TransferContext
from baton.worker.core.main import run_engine
from baton_prefill.connector import PrefillConnector
from baton_prefill.room_server import RoomServer


def _make_role(
    engine: Engine, settings: WorkerSettings, membership: TransferContext | None
) -> tuple[PrefillConnector, int]:
    assert membership
    listener = listen(settings.host, settings.bootstrap_port)
    role = PrefillConnector(engine, membership.identity.layout, partial(RoomServer, membership, listener))
    return role, listener.getsockname()[1]


run_engine(_make_role, "prefill")
