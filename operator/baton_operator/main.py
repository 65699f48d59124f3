"""The operator's process. kopf only watches, so it keeps no state on a pool and puts no finalizer there."""

import asyncio
import contextlib
import logging
import signal
from typing import Any, cast

import kopf
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from baton.core.sockets import listen
from baton.core.spec import GROUP, KIND, PLURAL
from baton_operator.cluster import RESOURCES, ApiError, Cluster
from baton_operator.objects import MANAGER, POOL_LABEL
from baton_operator.passes import Passes
from baton_operator.reconcile import Reconciler
from baton_operator.settings import OperatorSettings

log = logging.getLogger(__name__)


def run(settings: OperatorSettings) -> None:
    """Returns on SIGINT or SIGTERM."""
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(_Operator(settings).serve())


class _Operator:
    def __init__(self, settings: OperatorSettings) -> None:
        self._settings = settings
        self._cluster = Cluster()
        self._passes = Passes(Reconciler(self._cluster, settings).reconcile)
        self._trouble: str | None = "Starting"  # why /ready fails

    async def serve(self) -> None:
        server = await self._listen()
        main = asyncio.current_task()
        assert main is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main.cancel)  # until kopf takes over
        try:
            # kopf looks for the CRD once, and Helm may start this pod before the CRD is served.
            while not await self._ask_for_all():
                await asyncio.sleep(1)
            await self._watch()
        finally:
            await server.cleanup()

    async def _watch(self) -> None:
        registry, options = kopf.OperatorRegistry(), kopf.OperatorSettings()
        options.posting.enabled = False  # these two would need more rights
        options.scanning.disabled = True
        kopf.on.login(registry=registry)(kopf.login_via_client)
        for kind, (api_version, plural) in RESOURCES.items():
            group, _, version = api_version.rpartition("/")
            kopf.on.event(group, version, plural, id=plural, param=kind, registry=registry)(self._on_event)
            if kind != KIND:
                options.watching.label_selectors[group, version, plural] = POOL_LABEL

        resync = asyncio.create_task(self._resync())

        @kopf.on.cleanup(registry=registry)
        async def stop(**_: Any) -> None:
            resync.cancel()
            self._passes.cancel()

        namespaces = [self._settings.namespace] if self._settings.namespace else []
        log.info("Watching %s.%s in %s", PLURAL, GROUP, self._settings.namespace or "all namespaces")
        await kopf.operator(
            registry=registry,
            settings=options,
            standalone=True,
            identity=cast(Any, MANAGER),  # kopf's own choice fails for a user with no passwd entry
            namespaces=namespaces,
            clusterwide=not namespaces,
        )

    async def _on_event(self, *, body: kopf.Body, param: Any = None, **_: Any) -> None:
        name = body.metadata.name if param == KIND else body.metadata.labels.get(POOL_LABEL)
        if name and body.metadata.namespace:
            self._passes.ask(body.metadata.namespace, name)

    async def _resync(self) -> None:
        """Catches what no watch reports: a watch that stalled, or the end of a conflict."""
        while True:
            await asyncio.sleep(self._settings.resync_seconds)
            await self._ask_for_all()

    async def _ask_for_all(self) -> bool:
        try:
            if not await asyncio.to_thread(self._cluster.serves_pools):
                raise ApiError(404, f"the CRD {PLURAL}.{GROUP} is not installed")
            pools = await asyncio.to_thread(self._cluster.find, KIND, self._settings.namespace)
        except Exception as error:  # whatever it was, the periodic pass must go on
            self._trouble = f"Cannot list pools: {error}"
            log.warning("%s", self._trouble)
            return False
        for pool in pools:
            self._passes.ask(pool["metadata"]["namespace"], pool["metadata"]["name"])
        self._trouble = None
        return True

    async def _listen(self) -> web.AppRunner:
        async def health(_: web.Request) -> web.Response:
            return web.Response(text="ok")

        async def ready(_: web.Request) -> web.Response:
            return web.Response(status=503 if self._trouble else 200, text=self._trouble or "ok")

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

        app = web.Application()
        app.add_routes([web.get("/health", health), web.get("/ready", ready), web.get("/metrics", metrics)])
        server = web.AppRunner(app, access_log=None)
        await server.setup()
        await web.SockSite(server, listen(self._settings.host, self._settings.port)).start()
        return server
