"""The ranks agree on the fast all-reduce. They are threads with real Gloo groups, and stand-ins for the GPUs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from baton.layers import all_reduce
from baton.layers.all_reduce import BUFFER_BYTES, ONE_SHOT_BYTES, choose_algorithm, fully_connected
from baton.utils import slow_paths
from baton.utils.errors import BatonError

BF16, RANKS = torch.bfloat16, 4


@pytest.mark.parametrize(
    ("dtype", "size", "ranks", "multicast", "expected"),
    [
        (BF16, 16, 2, False, "one_shot"),
        (BF16, ONE_SHOT_BYTES, 8, True, "one_shot"),
        (BF16, ONE_SHOT_BYTES + 16, 8, True, "multimem"),
        (BF16, BUFFER_BYTES, 8, False, "two_shot"),
        (BF16, BUFFER_BYTES, 2, True, "two_shot"),
        (BF16, BUFFER_BYTES + 16, 2, True, None),
        (BF16, 24, 2, True, None),
        (BF16, 0, 2, True, None),
        (torch.float16, 16, 2, True, None),
    ],
)
def test_the_path_of_a_message(dtype, size, ranks, multicast, expected):
    assert choose_algorithm(dtype, size // dtype.itemsize, ranks, multicast) == expected


def test_bridged_pairs_are_fully_connected_only_in_twos():
    pairs = [[0, 12, 0, 0], [12, 0, 0, 0], [0, 0, 0, 12], [0, 0, 12, 0]]
    assert fully_connected(pairs, 2) and not fully_connected(pairs, 4) and not fully_connected([[0]], 2)


class HostMemory:
    """Symmetric memory between threads."""

    device = torch.device("cpu")

    def __init__(self, rank, buffers, barrier):
        self.rank, self.buffers, self.barrier, self.algorithms = rank, buffers, barrier, set()

    def nvlinks(self):
        return [[18] * RANKS] * RANKS

    def allocate(self, values, dtype):
        self.buffers[self.rank] = torch.empty(values, dtype=dtype)

    def connect(self):
        assert len(self.buffers) == RANKS
        return True

    def all_reduce(self, x, algorithm):
        self.algorithms.add(algorithm)
        self.buffers[self.rank][: len(x)] = x
        self.barrier.wait()
        total = sum(each[: len(x)] for each in self.buffers.values())
        self.barrier.wait()
        return total

    def finishes_within(self, _):
        return True


@pytest.fixture
def start(monkeypatch):
    """Returns each rank's result or BatonError. The arguments replace methods of rank 2's memory."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(slow_paths, "_first_details", {})
    monkeypatch.setattr(all_reduce, "_TRIED_BYTES", (16, ONE_SHOT_BYTES + 16))
    server, buffers = distributed.HashStore(), {}
    barrier = threading.Barrier(RANKS, timeout=10)

    def run(rank, methods):
        group = distributed.ProcessGroupGloo(server, rank, RANKS, timedelta(seconds=10))
        memory = type("Memory", (HostMemory,), methods if rank == 2 else {})(rank, buffers, barrier)
        try:
            return all_reduce.open_fast_all_reduce(
                memory, server, rank, RANKS, lambda x: (group.allreduce(x).wait(), x)[1]
            )
        except BatonError as error:
            return error

    with ThreadPoolExecutor(RANKS) as threads:
        yield lambda **methods: list(threads.map(run, range(RANKS), [methods] * RANKS))


def fail(*_):
    raise RuntimeError("CUDA driver error")


def wrong_when_large(memory, x, algorithm):
    total = HostMemory.all_reduce(memory, x, algorithm)
    total[-1] += algorithm == "multimem"
    return total


@pytest.mark.parametrize(("multicast", "algorithm"), [(True, "multimem"), (False, "two_shot")])
def test_all_ranks_try_the_algorithms_that_every_one_of_them_has(start, multicast, algorithm):
    for each in start(connect=lambda _: multicast):
        assert each.memory.algorithms == {"one_shot", algorithm} and each(torch.zeros(8)) is None
    assert not slow_paths.slow_paths()


@pytest.mark.parametrize("nvlinks", [lambda _: [[0] * RANKS] * RANKS, fail])
def test_without_nvlink_nccl_is_no_slow_path(start, nvlinks):
    assert start(nvlinks=nvlinks) == [None] * RANKS and not slow_paths.slow_paths()


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"allocate": fail}, "allocating symmetric memory: RuntimeError: CUDA driver error"),
        ({"connect": fail}, "sharing symmetric memory: RuntimeError"),
        ({"all_reduce": wrong_when_large}, "comparing it with NCCL: ValueError: the sums of 262160 bytes differ"),
    ],
)
def test_a_failure_on_one_rank_sends_all_to_nccl_and_is_reported(start, methods, cause):
    assert start(**methods) == [None] * RANKS
    assert f"rank 2 failed while {cause}" in slow_paths.slow_paths()["all_reduce"]


@pytest.mark.slow
def test_a_stuck_rank_stops_them_all_and_names_the_setting(start, monkeypatch):
    monkeypatch.setattr(all_reduce, "STAGE_SECONDS", 2)
    for each in start(finishes_within=lambda *_: False):
        assert "stuck while comparing it with NCCL. Set BATON_ALL_REDUCE=nccl" in str(each)
