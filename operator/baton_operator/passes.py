"""When each pool is reconciled: soon after it is asked for, never twice at once, and again after a failure."""

import asyncio
import logging
from collections.abc import Callable

from prometheus_client import Counter

from baton_operator.cluster import ApiError

log = logging.getLogger(__name__)

_PASSES = Counter("baton_operator_reconciles", "Passes over a pool", ["result"])
_AT_ONCE = 4
_PAUSE_SECONDS = 0.1  # after a pass, so that a burst of events asks for one more
_MAX_BACKOFF_SECONDS = 30


class Passes:
    """Holds at most one task and one request for each pool."""

    def __init__(self, reconcile: Callable[[str, str], None]) -> None:
        self._reconcile = reconcile
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._asked: set[tuple[str, str]] = set()
        self._tasks: dict[tuple[str, str], asyncio.Task[None]] = {}

    def ask(self, namespace: str, name: str) -> None:
        self._asked.add(key := (namespace, name))
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(self._run(key))

    def cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _run(self, key: tuple[str, str]) -> None:
        pause = _PAUSE_SECONDS
        while key in self._asked:
            async with self._slots:
                self._asked.remove(key)
                result = await asyncio.to_thread(self._attempt, *key)
            _PASSES.labels(result).inc()
            if result != "done":
                self._asked.add(key)
            pause = min(2 * pause, _MAX_BACKOFF_SECONDS) if result == "failed" else _PAUSE_SECONDS
            await asyncio.sleep(pause)
        del self._tasks[key]

    def _attempt(self, namespace: str, name: str) -> str:
        try:
            self._reconcile(namespace, name)
        except ApiError as error:
            if error.status in (404, 409):  # an object changed between the look and the write
                return "overtaken"
            log.warning("Pool %s in %s: %s", name, namespace, error)
            return "failed"
        except Exception:  # one pool must not stop the others
            log.exception("Pool %s in %s", name, namespace)
            return "failed"
        return "done"
