"""What the routers of a pool share through Redis. Its client is slow to import, so a pool with none leaves this out."""

from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from baton.config.settings import RouterSettings
from baton.store.redis import RedisServer
from baton_router.backend import RouterBackend
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.redis_sessions import RedisSessions
from baton_router.shared_queue.backend import QueuedBackend, SharedQueue
from baton_router.shared_queue.redis_queue import RedisQueue
from baton_router.shared_queue.resume import with_tickets


def share(
    settings: RouterSettings, app: FastAPI, registry: CollectorRegistry, dispatcher: Dispatcher, relay: RouterBackend
) -> SharedQueue | None:
    server = RedisServer.of_pool(settings.required_redis_url("shared_queue"))
    app.state.sessions = RedisSessions(server, settings.pool_name)
    if not settings.shared_queue:
        return None
    queue = SharedQueue(RedisQueue(server, settings.pool_name), dispatcher, relay)
    registry.register(queue)
    app.add_middleware(with_tickets, backend_for=partial(QueuedBackend, queue))
    return queue
