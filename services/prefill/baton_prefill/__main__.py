"""The engine process of a prefill worker."""

from functools import partial

from baton.core.settings import WorkerSettings
from baton.core.sockets import listen
from baton.engine.loop import Engine
from baton.worker.engine_process import run_engine
from baton.worker.role import Membership
from baton_prefill.role import PrefillRole
from baton_prefill.room_server import RoomServer


def _make_role(engine: Engine, settings: WorkerSettings, membership: Membership | None) -> tuple[PrefillRole, int]:
    assert membership
    listener = listen(settings.host, settings.bootstrap_port)
    role = PrefillRole(engine, membership.identity.layout, partial(RoomServer, membership, listener))
    return role, listener.getsockname()[1]


run_engine(_make_role, "prefill")
