"""When each pool is reconciled: soon after it is asked for, never twice at once, and again after a failure."""

import asyncio
import logging
from collections.abc import Callable

from prometheus_client import Counter, Histogram
from urllib3.exceptions import HTTPError

from baton.utils.clock import active_time
from baton_operator.controller.kube_client import ApiError
from baton_operator.resources.objects import Changed, ObjectVersion, PoolKey

log = logging.getLogger(__name__)

_PASSES = Counter("baton_operator_reconciles", "Passes over a pool", ["result"])
_SECONDS = Histogram("baton_operator_reconcile_seconds", "The time that a pass takes")
_AT_ONCE = 4
_PAUSE_SECONDS = 0.1  # after a pass, so that a burst of events asks for one more
_MAX_BACKOFF_SECONDS = 30
_ANYWAY = ObjectVersion("", 1)  # which no pass has seen


class WorkQueue:
    """Holds at most one task for each pool, and one number for each of its objects that has changed."""

    def __init__(
        self, reconcile: Callable[[PoolKey, Changed], None], has_seen: Callable[[PoolKey, ObjectVersion], bool]
    ) -> None:
        self._reconcile = reconcile
        self._has_seen = has_seen
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._asked: dict[PoolKey, dict[str, int]] = {}
        self._tasks: dict[PoolKey, asyncio.Task[None]] = {}
        self._began: dict[PoolKey, float] = {}

    def ask(self, key: PoolKey, because: ObjectVersion = _ANYWAY) -> None:
        """Nothing comes of a change that a pass has seen by then, such as one of its own."""
        changes = self._asked.setdefault(key, {})
        changes[because.uid] = max(because.number, changes.get(because.uid, 0))
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._run(key))

    def longest_seconds(self) -> float:
        """Of the passes that are running."""
        return active_time() - min(self._began.values()) if self._began else 0.0

    async def _run(self, key: PoolKey) -> None:
        pause = _PAUSE_SECONDS
        while key in self._asked:
            async with self._slots:
                changes = (ObjectVersion(*change) for change in self._asked.pop(key).items())
                if not (changed := {each.uid for each in changes if not self._has_seen(key, each)}):
                    break
                self._began[key] = active_time()
                result = await asyncio.to_thread(self._attempt, key, None if _ANYWAY.uid in changed else changed)
                _SECONDS.observe(active_time() - self._began.pop(key))
            _PASSES.labels(result).inc()
            if result != "done":
                self.ask(key)
            pause = min(2 * pause, _MAX_BACKOFF_SECONDS) if result == "failed" else _PAUSE_SECONDS
            await asyncio.sleep(pause)
        del self._tasks[key]

    def _attempt(self, key: PoolKey, changed: Changed) -> str:
        try:
            self._reconcile(key, changed)
        except (ApiError, HTTPError) as error:
            if isinstance(error, ApiError) and error.status in (404, 409):  # changed between the look and the write
                return "overtaken"
            log.warning("Pool %s in %s: %s", key.name, key.namespace, error)
            return "failed"
        except Exception:  # one pool must not stop the others
            log.exception("Pool %s in %s", key.name, key.namespace)
            return "failed"
        return "done"
