"""What the routers of a pool share through Redis. Its client is slow to import, so a pool with none leaves this out."""

from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from baton.core.settings import RouterSettings
from baton.store.redis import RedisServer
from baton_router.dispatcher import Dispatcher
from baton_router.relay import Relay
from baton_router.sessions import RedisSessions
from baton_router.shared_queue.ledger import Ledger
from baton_router.shared_queue.queue import Queued, SharedQueue
from baton_router.shared_queue.tickets import with_tickets


def share(
    settings: RouterSettings, app: FastAPI, registry: CollectorRegistry, dispatcher: Dispatcher, relay: Relay
) -> SharedQueue | None:
    server = RedisServer.of_pool(settings.required_redis_url("shared_queue"))
    app.state.sessions = RedisSessions(server, settings.pool_name)
    if not settings.shared_queue:
        return None
    queue = SharedQueue(Ledger(server, settings.pool_name), dispatcher, relay)
    registry.register(queue)
    app.add_middleware(with_tickets, backend_for=partial(Queued, queue))
    return queue
