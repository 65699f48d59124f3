"""The work queue. It coalesces events, never reconciles a pool twice at once, and retries with backoff."""

import asyncio
import logging

from prometheus_client import Counter, Histogram
from urllib3.exceptions import HTTPError

from baton.utils.clock import active_time
from baton_operator.controller.kube_client import ApiError
from baton_operator.controller.reconcile import Reconciler
from baton_operator.resources.objects import Changed, ObjectVersion, PoolKey

log = logging.getLogger(__name__)

_RECONCILES = Counter("baton_operator_reconciles", "Reconciles of a pool", ["result"])
_SECONDS = Histogram("baton_operator_reconcile_seconds", "The duration of a reconcile")
_MAX_CONCURRENT_RECONCILES = 4
_PAUSE_SECONDS = 0.1  # after a reconcile, so that a burst of events causes only one more
_MAX_BACKOFF_SECONDS = 30
_FORCED = ObjectVersion("", 1)  # No reconcile has seen this version, so it always causes one.


class WorkQueue:
    """Holds at most one task for each pool, and the latest resourceVersion of each of its objects that has changed."""

    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_RECONCILES)
        self._pending: dict[PoolKey, dict[str, int]] = {}
        self._tasks: dict[PoolKey, asyncio.Task[None]] = {}
        self._began: dict[PoolKey, float] = {}

    def add(self, key: PoolKey, changed_to: ObjectVersion = _FORCED) -> None:
        """Queue a reconcile. It is skipped if an earlier one has already seen that version, such as its own write."""
        changes = self._pending.setdefault(key, {})
        changes[changed_to.uid] = max(changed_to.number, changes.get(changed_to.uid, 0))
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._run(key))

    def longest_seconds(self) -> float:
        """How long the oldest running reconcile has been running."""
        return active_time() - min(self._began.values()) if self._began else 0.0

    async def _run(self, key: PoolKey) -> None:
        pause = _PAUSE_SECONDS
        while key in self._pending:
            async with self._slots:
                changes = (ObjectVersion(*change) for change in self._pending.pop(key).items())
                if not (changed := {each.uid for each in changes if not self._reconciler.has_seen(key, each)}):
                    break
                self._began[key] = active_time()
                result = await asyncio.to_thread(self._attempt, key, None if _FORCED.uid in changed else changed)
                _SECONDS.observe(active_time() - self._began.pop(key))
            _RECONCILES.labels(result).inc()
            if result != "done":
                self.add(key)
            pause = min(2 * pause, _MAX_BACKOFF_SECONDS) if result == "failed" else _PAUSE_SECONDS
            await asyncio.sleep(pause)
        del self._tasks[key]

    def _attempt(self, key: PoolKey, changed: Changed) -> str:
        try:
            self._reconciler.reconcile(key, changed)
        except (ApiError, HTTPError) as error:
            if isinstance(error, ApiError) and error.is_conflict:
                return "overtaken"
            log.warning("%s: %s", key, error)
            return "failed"
        except Exception:  # one pool must not stop the others
            log.exception("%s", key)
            return "failed"
        return "done"
