"""A thread pool that takes tasks from tenants (API keys) in round robin, and lets small tasks pass large ones."""

import heapq
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class _TenantQueue(Generic[T]):
    """Pops its smallest and its oldest item alternately, so small items are quick and large ones never starve."""

    def __init__(self) -> None:
        self.items: OrderedDict[int, T] = OrderedDict()
        self._sizes: list[tuple[float, int]] = []  # a heap. It may hold stale entries of items popped by age.
        self._numbers = itertools.count()
        self._by_size = False

    def push(self, size: float, item: T) -> None:
        number = next(self._numbers)
        self.items[number] = item
        heapq.heappush(self._sizes, (size, number))
        if len(self._sizes) > 2 * len(self.items):
            self._sizes = sorted(entry for entry in self._sizes if entry[1] in self.items)

    def pop(self) -> T:
        self._by_size = not self._by_size
        if not self._by_size:
            return self.items.popitem(last=False)[1]
        while (number := heapq.heappop(self._sizes)[1]) not in self.items:
            pass
        return self.items.pop(number)


class RoundRobinQueue(Generic[T]):
    """Pops from each tenant's queue in round robin."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, _TenantQueue[T]] = OrderedDict()

    def push(self, tenant: str, size: float, item: T) -> None:
        if tenant not in self._tenants:
            self._tenants[tenant] = _TenantQueue()
        self._tenants[tenant].push(size, item)

    def pop(self) -> T:
        tenant, queue = self._tenants.popitem(last=False)
        item = queue.pop()
        if queue.items:
            self._tenants[tenant] = queue
        return item


class FairThreadPool:
    """The queue is unbounded. Callers bound it by submitting at most one task for each request or sequence."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._queue: RoundRobinQueue[tuple[Future[Any], Callable[[], Any]]] = RoundRobinQueue()
        self._lock = threading.Lock()

    def submit(self, tenant: str, size: float, work: Callable[[], T]) -> Future[T]:
        """`size` is an estimate of the work, in a unit that all tasks of this pool share."""
        future: Future[T] = Future()
        with self._lock:
            self._queue.push(tenant, size, (future, work))
        self._threads.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        with self._lock:
            future, work = self._queue.pop()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:  # A Rust panic is not an Exception.
                future.set_exception(error)
                del future  # or the error's traceback would keep the task alive in a cycle
