"""Runs each job in a process of its own, which returns the card's memory and confines a CUDA error to that job."""

import multiprocessing
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple, Self

import psutil
import torch

from baton.utils.errors import BatonError
from benchmarks.gpu_check.jobs import Job
from benchmarks.gpu_check.records import Problem, Record


class GpuProperties(NamedTuple):
    capability: str  # such as 9.0
    free_bytes: int


def find_gpu() -> GpuProperties | None:
    """Asks in another process, since one that has started CUDA cannot fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as other:
        return other.submit(_describe_gpu).result()


def _describe_gpu() -> GpuProperties | None:
    if not torch.cuda.is_available():
        return None
    return GpuProperties(".".join(map(str, torch.cuda.get_device_capability())), torch.cuda.mem_get_info()[0])


class JobProcess:
    """It prepares at once, and uses the device only after `start`.

    It is forked, which saves importing torch again, so the parent must not have touched CUDA.
    """

    def __init__(self, job: Job) -> None:
        self.job, context = job, multiprocessing.get_context("fork")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs, self._connection))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def wait_until_prepared(self, seconds: float) -> None:
        self._connection.poll(seconds)

    def start(self) -> None:
        with suppress(OSError):  # `records` says why it has ended.
            self._connection.send(None)

    def records(self, seconds: float) -> Iterator[Record]:
        deadline = time.monotonic() + seconds
        try:
            while self._connection.poll(max(0, deadline - time.monotonic())):
                if (message := self._connection.recv()) == "done":
                    return
                if message != "prepared":
                    yield message
            yield Problem(self.job.name, f"It had not finished after {seconds:g} s. Raise --timeout.")
        except (EOFError, OSError):
            self._process.join()
            yield Problem(self.job.name, f"Its process ended with status {self._process.exitcode}")
        finally:
            self._stop()

    def _stop(self) -> None:
        if self._process.is_alive():
            with suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.join()


def _serve(job: Job, parent: Connection, parents_end: Connection) -> None:
    parents_end.close()
    try:
        work = job.prepare()
        parent.send("prepared")
        parent.recv()
        for record in work():
            parent.send(record)
    except (EOFError, BrokenPipeError):  # The parent has gone.
        return
    except Exception as error:  # A compiler, a driver or a kernel may raise anything.
        parent.send(Problem(job.name, str(error) if isinstance(error, BatonError) else traceback.format_exc()))
    parent.send("done")
