"""Borrowing the cores of idle workers. A process joins a table for good, so these run in a child."""

import multiprocessing
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import psutil
import pytest
import torch

from baton.kernels.cpu import _native
from baton.kernels.cpu.backend import NativeKernels
from baton.kernels.cpu.threads import borrow_idle_cores, thread_count
from baton.utils.core_table import CoreShare, create_core_table
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def in_child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result(120)


@pytest.fixture
def pair(tmp_path):
    with create_core_table(tmp_path / "cores", 2, [1, 1]):
        yield tmp_path / "cores"


def join(path, index=0, ranks=1):
    torch.set_num_threads(1)
    borrow_idle_cores(share := CoreShare(path, index), ranks)
    return share


def allowed_threads(path, index, ranks):
    join(path, index, ranks)
    return _native.allowed_threads()


# A worker is busy (b), idle (i), starting (s), or has not renewed its hold in time (x), as when killed or frozen.
@pytest.mark.parametrize(
    ("cores", "threads", "ranks", "states", "expected"),
    [
        (5, [3, 2], [1, 1], "bi", [5, 2]),
        (5, [3, 2], [1, 1], "bb", [3, 2]),
        (5, [3, 2], [1, 1], "xb", [3, 5]),
        (5, [3, 2], [1, 1], "si", [3, 2]),
        (9, [3, 3, 3], [1, 1, 1], "bib", [5, 3, 4]),
        (9, [3, 3, 3], [1, 1, 1], "sib", [3, 3, 6]),
        (2, [1, 1, 1], [1, 1, 1], "bib", [1, 1, 1]),
        (2, [1, 1, 1], [1, 1, 1], "iib", [1, 1, 2]),
        (2, [1, 1, 1], [1, 1, 1], "bbb", [1, 1, 1]),
        (9, [6, 3], [2, 1], "bi", [4, 3]),
        (9, [6, 3], [2, 1], "ib", [3, 9]),
    ],
)
def test_idle_cores_are_divided_among_busy_workers(in_child, tmp_path, cores, threads, ranks, states, expected):
    with create_core_table(path := tmp_path / "cores", cores, threads):
        for index, state in enumerate(states):
            share = CoreShare(path, index)
            share.hold(0 if state == "x" else 600, borrow=state != "s")
            if state == "i":
                share.release()
        assert [in_child(allowed_threads, path, index, size) for index, size in enumerate(ranks)] == expected


def alone_and_beside_the_owner(path):
    ours, theirs = join(path), CoreShare(path, 1)
    layer, x = NativeKernels(torch.float32).linear(torch.randn(2048, 1024)), torch.randn(64, 1024)
    ours.hold(600), theirs.hold(600)
    expected, beside = layer(x), thread_count()
    assert ours.saved_seconds == 0

    theirs.release()
    eventually(lambda: all([torch.equal(layer(x), expected)]) and ours.saved_seconds > 0.005, 60)
    assert torch.equal(layer(x), expected)
    assert thread_count() == beside == 2  # so that work is divided, and sums are rounded, alike


def test_a_borrowed_core_runs_tasks_only_while_its_owner_is_idle_and_changes_no_result(in_child, pair):
    in_child(alone_and_beside_the_owner, pair)


def interrupted_product(path):
    """The processor time of the caller, and of the borrowed core, in one product during which the owner returns."""
    ours, theirs = join(path), CoreShare(path, 1)
    layer = NativeKernels(torch.float32, "portable").linear(torch.ones(4096, 4096))
    x, python_threads = torch.ones(1024, 4096), {threading.get_native_id()}

    def multiply():
        python_threads.add(threading.get_native_id())
        return layer(x), time.thread_time()

    def helper_seconds():
        return sum(it.user_time + it.system_time for it in psutil.Process().threads() if it.id not in python_threads)

    ours.hold(600)
    before = helper_seconds()
    with ThreadPoolExecutor(1) as caller:
        product = caller.submit(multiply)
        while helper_seconds() < before + 0.04 and not product.done():
            time.sleep(0.001)
        theirs.hold(600)
        result, caller_seconds = product.result()
    assert (result == 4096).all()
    return caller_seconds, helper_seconds() - before


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does psutil give a thread's own id")
def test_a_borrowed_core_is_given_back_in_the_middle_of_a_product(in_child, pair):
    caller, borrowed = in_child(interrupted_product, pair)
    assert 0.03 < borrowed < caller / 3
