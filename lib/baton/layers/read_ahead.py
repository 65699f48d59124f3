"""Runs a list of reads on threads, ahead of a consumer that takes their results in order."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class ReadAheadLimits(NamedTuple):
    threads: int
    bytes: int  # of the reads that have started and have not been taken
    reads: int  # likewise
    min_bytes: int  # A smaller read takes less time than handing it to a thread does.


class ReadAhead(Generic[T]):
    """A read that is too small or too large for the limits, or that is taken late, runs in the consumer's thread."""

    def __init__(self, read: Callable[[int], T], sizes: Sequence[int], limits: ReadAheadLimits) -> None:
        """`read` takes a read's number, and `sizes` has the bytes that each will hold."""
        self._read, self._sizes, self._limits = read, sizes, limits
        self._threads = ThreadPoolExecutor(limits.threads, "weight-reads")
        self._started: dict[int, Future[T]] = {}  # in order
        self._next = self._held_bytes = 0

    def take(self, number: int) -> T:
        """Earlier reads that were never taken are dropped."""
        while self._started and (first := next(iter(self._started))) < number:
            if not (skipped := self._pop(first)).cancel():
                skipped.exception()  # waits, so that its memory is free
        own = self._pop(number) if number in self._started else None
        self._next = max(self._next, number + 1)
        self._start_more()
        return own.result() if own else self._read(number)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._started.clear()

    def _pop(self, number: int) -> Future[T]:
        self._held_bytes -= self._sizes[number]
        return self._started.pop(number)

    def _start_more(self) -> None:
        limits = self._limits
        while self._next < len(self._sizes) and len(self._started) < limits.reads:
            if limits.min_bytes <= (size := self._sizes[self._next]) <= limits.bytes:
                if self._held_bytes + size > limits.bytes:
                    return
                self._started[self._next] = self._threads.submit(self._read, self._next)
                self._held_bytes += size
            self._next += 1
