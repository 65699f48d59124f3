"""The table in shared memory through which the CPU workers of one `baton up` lend each other their idle cores.

A worker holds its cores until a time that it renews at each step. So one that is killed or frozen loses them by
itself, and no process ever waits for another. `kernels/cpu/csrc/cores.cpp` reads the table, and does the borrowing.
"""

import logging
import mmap
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from baton.utils.memfds import can_share_memfds, descriptor_path

log = logging.getLogger(__name__)

CORE_TABLE_VARIABLE = "_BATON_CORE_TABLE"  # the worker's index, a colon and the table's path

# The table is rows of 64-bit words, as in cores.cpp: a header, and then one row for each worker.
_ROW_WORDS = 16
_CORES, _WORKERS = 0, 1
_THREADS, _HELD_UNTIL, _MAY_BORROW, _BORROWED_NANOSECONDS = 0, 1, 2, 8


@contextmanager
def create_core_table(path: Path, cores: int, threads: Sequence[int]) -> Iterator[None]:
    """`threads` has each worker's own share, for all of its ranks together."""
    words = memoryview(bytearray(8 * _ROW_WORDS * (1 + len(threads)))).cast("q")
    words[_CORES], words[_WORKERS] = cores, len(threads)
    for row, own in enumerate(threads, 1):
        words[row * _ROW_WORDS + _THREADS] = own
    with ExitStack() as stack:
        if can_share_memfds():  # A store to a mapped file on disk can wait for the disk.
            path.symlink_to(descriptor_path(stack.enter_context(open(os.memfd_create("baton-cores"), "rb")).fileno()))
        path.write_bytes(words)
        yield


class CoreShare:
    """One worker's row of the table."""

    def __init__(self, path: Path, index: int) -> None:
        with path.open("r+b") as file:
            self.table = mmap.mmap(file.fileno(), 0)
        words, start = memoryview(self.table).cast("q"), (1 + index) * _ROW_WORDS
        self.index, self.machine_cores, self._row = index, words[_CORES], words[start : start + _ROW_WORDS]

    def hold(self, seconds: float, borrow: bool = True) -> None:
        """Takes this worker's cores back, for at most that long. Meanwhile it may `borrow` those of idle workers."""
        self._row[_MAY_BORROW] = borrow
        self._row[_HELD_UNTIL] = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + int(1e9 * min(seconds, 1e6))

    def release(self) -> None:
        self._row[_HELD_UNTIL] = 0

    @property
    def saved_seconds(self) -> float:
        """How long its own threads would have taken for all the tasks that borrowed cores have run."""
        return self._row[_BORROWED_NANOSECONDS] / self._row[_THREADS] / 1e9


@cache
def core_group() -> str:
    """A name that is the same in the workers of one table, or "" in a worker that has none."""
    return Path(os.environ.get(CORE_TABLE_VARIABLE, "")).parent.name


@cache
def own_core_share() -> CoreShare | None:
    """The share that `baton up` has given to this process's worker."""
    index, _, path = os.environ.get(CORE_TABLE_VARIABLE, "").partition(":")
    try:
        return CoreShare(Path(path), int(index)) if path else None
    except OSError as error:
        log.warning("This worker cannot use the cores of idle workers: %s", error)
        return None
