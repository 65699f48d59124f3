"""The operator's process: watches, the periodic resync, and the health and metrics endpoints."""

import asyncio
import contextlib
import itertools
import logging
import signal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest

from baton.config.spec import GROUP, KIND, PLURAL
from baton.utils.sockets import listen
from baton_operator.autoscaler.poller import RouterPoller
from baton_operator.controller.kube_client import ApiError, KubeClient
from baton_operator.controller.reconcile import Reconciler
from baton_operator.controller.watch import start_watching
from baton_operator.controller.work_queue import WorkQueue
from baton_operator.resources.objects import ObjectVersion, PoolKey, name_of
from baton_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

_POOLS = Gauge("baton_operator_pools", "Pools that this operator manages", ["ready"])
_RESYNCS_PER_RECONCILE = 10  # resyncs between two full reconciles of a complete pool whose version is unchanged
_STUCK_SECONDS = 600  # for one reconcile, although each of its API calls has a time-out


def run(settings: OperatorSettings) -> None:
    """Run until SIGINT or SIGTERM."""
    with contextlib.suppress(asyncio.CancelledError, KeyboardInterrupt):
        asyncio.run(_Operator(settings).serve())


class _Operator:
    def __init__(self, settings: OperatorSettings) -> None:
        self._settings = settings
        self._kube = KubeClient()
        self._poller = RouterPoller(settings.scale_down_seconds)
        self._reconciler = Reconciler(self._kube, settings, self._poller)
        self._queue = WorkQueue(self._reconciler)
        self._not_ready: str | None = "Starting"  # why /ready fails

    async def serve(self) -> None:
        server, loop, main = await self._listen(), asyncio.get_running_loop(), asyncio.current_task()
        assert main is not None
        loop.add_signal_handler(signal.SIGTERM, main.cancel)
        try:
            # kopf looks for the CRD once, and Helm may start this pod before the CRD is served.
            while await self._list_pools() is None:
                await asyncio.sleep(1)
            namespaces = self._settings.namespace
            log.info("Watching %s.%s in %s", PLURAL, GROUP, ", ".join(namespaces) or "all namespaces")
            start_watching(namespaces, lambda key, version: loop.call_soon_threadsafe(self._queue.add, key, version))
            await asyncio.gather(self._resync(), self._poller.run(self._queue.add))
        finally:
            await server.cleanup()

    async def _resync(self) -> None:
        """Catches what no watch reports: a watch that stalled, the end of a conflict, or time that has passed."""
        for turn in itertools.count():
            pools, due = await self._list_pools(), []
            for number, (key, version) in enumerate((pools or {}).items()):
                self._queue.add(key, version)
                cache = self._reconciler.caches.get(key)
                if cache and (not cache.complete or (number + turn) % _RESYNCS_PER_RECONCILE == 0):
                    due.append(key)
            if pools is not None:
                due += self._reconciler.caches.copy().keys() - pools.keys()
            for key in due:  # spread out, so that an edit never queues behind them
                await asyncio.sleep(self._settings.resync_seconds / (len(due) + 1))
                self._queue.add(key)
            await asyncio.sleep(self._settings.resync_seconds / (len(due) + 1))

    async def _list_pools(self) -> dict[PoolKey, ObjectVersion] | None:
        """A namespace that cannot be listed, as when it has been deleted, holds up no other."""
        pools: dict[PoolKey, ObjectVersion] = {}
        namespaces, errors = self._settings.namespace or [""], []
        for namespace in namespaces:
            try:
                pools |= await asyncio.to_thread(self._pools_in, namespace)
            except Exception as error:  # whatever it was, the resync must go on
                errors.append(f"Cannot list pools: {error}")
                log.warning("%s", errors[-1])
        self._not_ready = errors[0] if len(errors) == len(namespaces) else None
        return None if self._not_ready else pools

    def _pools_in(self, namespace: str) -> dict[PoolKey, ObjectVersion]:
        if not self._kube.has_crd():
            raise ApiError(404, f"the CRD {PLURAL}.{GROUP} is not installed")
        pools = self._kube.find(KIND, namespace)
        return {PoolKey(each["metadata"]["namespace"], name_of(each)): ObjectVersion.of(each) for each in pools}

    async def _listen(self) -> web.AppRunner:
        async def health(_: web.Request) -> web.Response:
            stuck = self._queue.longest_seconds() > _STUCK_SECONDS
            return web.Response(status=503 if stuck else 200, text="A reconcile is stuck" if stuck else "ok")

        async def ready(_: web.Request) -> web.Response:
            return web.Response(status=503 if self._not_ready else 200, text=self._not_ready or "ok")

        async def metrics(_: web.Request) -> web.Response:
            states = [cache.ready for cache in self._reconciler.caches.copy().values()]
            for state in (True, False):
                _POOLS.labels(str(state).lower()).set(states.count(state))
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", metrics)])
        server = web.AppRunner(app, access_log=None)
        await server.setup()
        await web.SockSite(server, listen(self._settings.host, self._settings.port)).start()
        return server
