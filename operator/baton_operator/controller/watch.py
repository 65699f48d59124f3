"""Watches pools and their owned objects with kopf, which here stores no state on a pool and adds no finalizer.

Each namespace has a thread and a loop of its own: when one watch fails for good, kopf cancels every task in its loop.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import kopf

from baton.config.spec import KIND
from baton_operator.resources.objects import MANAGER, POOL_LABEL, RESOURCES, ObjectVersion, PoolKey

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """kopf would copy each event's object several times, for a diff that no handler here reads."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def start_watching(namespaces: list[str], changed: Callable[[PoolKey, ObjectVersion], object]) -> None:
    """`changed` is called from another thread, for as long as the process lives."""
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # it warns that it gets no signals
    for scope in [[namespace] for namespace in namespaces] or [[]]:
        threading.Thread(target=_keep_watching, args=[scope, changed], name="watches", daemon=True).start()


def _keep_watching(namespaces: list[str], changed: Callable[[PoolKey, ObjectVersion], object]) -> None:
    while True:
        try:
            asyncio.run(_watch(namespaces, changed))
        except Exception as error:  # The periodic resync carries on meanwhile.
            log.warning("The watches have failed, and will start again: %r", error)
        time.sleep(_RETRY_SECONDS)


async def _watch(namespaces: list[str], changed: Callable[[PoolKey, ObjectVersion], object]) -> None:
    async def on_event(*, body: kopf.Body, param: Any = None, **_: Any) -> None:
        name = body.metadata.name if param == KIND else body.metadata.labels.get(POOL_LABEL)
        if name and body.metadata.namespace:
            changed(PoolKey(body.metadata.namespace, name), ObjectVersion.of(body))

    registry, options = kopf.OperatorRegistry(), kopf.OperatorSettings()
    options.posting.enabled = False
    options.persistence.diffbase_storage = _NoDiffBase()
    options.scanning.disabled = True  # it would need more rights
    options.queueing.idle_timeout = 0.1  # until then, each object's worker holds on to its last body
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind, (api_version, plural) in RESOURCES.items():
        if kind == "Event":
            continue
        group, _, version = api_version.rpartition("/")
        kopf.on.event(group, version, plural, id=plural, param=kind, registry=registry)(on_event)
        if kind != KIND:
            options.watching.label_selectors[group, version, plural] = POOL_LABEL
    await kopf.operator(
        registry=registry,
        settings=options,
        standalone=True,
        identity=cast(Any, MANAGER),  # kopf's own choice fails for a user with no passwd entry
        namespaces=namespaces,
        clusterwide=not namespaces,
    )
