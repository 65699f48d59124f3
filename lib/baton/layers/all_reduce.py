"""A low-latency all-reduce for small messages, between GPUs that NVLink joins. All other messages take NCCL.

A rank that took another path than its peers would leave them waiting for ever. So after each stage of the start-up,
every rank learns every rank's outcome, and the path of a message depends only on its dtype and its size.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import DistError, Store  # type: ignore[attr-defined]

from baton.kernels.cuda.symmetric_memory import Algorithm, SymmetricMemory
from baton.utils.errors import BatonError
from baton.utils.slow_paths import report_slow_path

log = logging.getLogger(__name__)

DTYPE = torch.bfloat16  # torch's kernels do not take float16.
BUFFER_BYTES = 8 << 20  # on each GPU: 512 tokens of a hidden size of 8,192
ONE_SHOT_BYTES = 256 << 10  # In one-shot, each rank reads every buffer. In two-shot, it sums a part and shares it.
STAGE_SECONDS = 60.0
_VECTOR_BYTES = 16
_TRIED_BYTES = _VECTOR_BYTES, ONE_SHOT_BYTES, ONE_SHOT_BYTES + _VECTOR_BYTES, BUFFER_BYTES
_YES, _NO = "yes", "no"


def choose_algorithm(dtype: torch.dtype, values: int, ranks: int, multicast: bool) -> Algorithm | None:
    """None for NCCL."""
    size = values * dtype.itemsize
    if dtype != DTYPE or not 0 < size <= BUFFER_BYTES or size % _VECTOR_BYTES:
        return None
    if size <= ONE_SHOT_BYTES:
        return "one_shot"
    return "multimem" if multicast and ranks >= 4 else "two_shot"  # With fewer ranks, multicast saves nothing.


def fully_connected(nvlinks: Sequence[Sequence[int]], ranks: int) -> bool:
    return len(nvlinks) >= ranks and all(nvlinks[a][b] for a in range(ranks) for b in range(ranks) if a != b)


@dataclass(frozen=True)
class FastAllReduce:
    memory: SymmetricMemory
    ranks: int
    multicast: bool

    def __call__(self, x: Tensor) -> Tensor | None:
        """The sum, or None if this message is left to NCCL."""
        algorithm = choose_algorithm(x.dtype, x.numel(), self.ranks, self.multicast)
        return self.memory.all_reduce(x, algorithm) if algorithm else None


def open_fast_all_reduce(
    memory: SymmetricMemory, store: Store, rank: int, ranks: int, reference: Callable[[Tensor], Tensor]
) -> FastAllReduce | None:
    """Every rank calls it at the same time, and all or none get one. `reference` is NCCL's all-reduce."""
    stages = _Stages(store, rank, ranks)
    try:
        linked = stages.run("finding NVLinks", lambda: fully_connected(memory.nvlinks(), ranks))
    except _StageError as error:  # Not a slow path, since the GPUs may have no NVLink.
        log.info("All-reduce uses NCCL, since %s", error)
        return None
    if not linked:
        log.info("All-reduce uses NCCL, since NVLink does not join every two of the GPUs")
        return None
    try:
        stages.run("allocating symmetric memory", lambda: memory.allocate(BUFFER_BYTES // DTYPE.itemsize, DTYPE))
        fast = FastAllReduce(memory, ranks, multicast=stages.run("sharing symmetric memory", memory.connect))
        messages = _trial_messages(rank, memory.device)
        expected = [reference(each.clone()) for each in messages]
        stages.run("comparing it with NCCL", lambda: _compare(fast, messages, expected))
    except _StageError as error:
        report_slow_path("all_reduce", f"Small all-reduces take NCCL, which is the slower path, since {error}")
        return None
    log.info(
        "All-reduces of up to %d MiB use symmetric memory%s", BUFFER_BYTES >> 20, " with multicast" * fast.multicast
    )
    return fast


def _trial_messages(rank: int, device: torch.device) -> list[Tensor]:
    """Small integers, whose sum is exact in any order. Each size comes twice, so that a stale read would show."""
    generator = torch.Generator(device).manual_seed(rank)
    sizes = [size // DTYPE.itemsize for size in 2 * _TRIED_BYTES]
    return [torch.randint(-8, 9, (size,), generator=generator, dtype=DTYPE, device=device) for size in sizes]


def _compare(fast: FastAllReduce, messages: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    results = [fast(each) for each in messages]
    if not fast.memory.finishes_within(STAGE_SECONDS):
        raise _stuck("comparing it with NCCL")
    for result, wanted in zip(results, expected, strict=True):
        if result is None or not result.equal(wanted):
            raise ValueError(f"the sums of {wanted.nbytes} bytes differ")


def _stuck(stage: str) -> BatonError:
    """A rank that waits inside the driver or a kernel cannot be interrupted, so the worker has to exit."""
    return BatonError(f"The fast all-reduce is stuck while {stage}. Set BATON_ALL_REDUCE=nccl to start without it.")


class _StageError(Exception):
    """A stage failed on some rank. Every rank raises it."""


@dataclass(frozen=True)
class _Stages:
    """Outcomes go through the store, since the GPU of a rank that has failed may be unable to run a collective."""

    store: Store
    rank: int
    ranks: int

    def run(self, stage: str, function: Callable[[], bool | None]) -> bool:
        """Whether `function` returned True on every rank."""
        try:
            outcome = _YES if function() else _NO
        except BatonError:
            raise
        except Exception as error:  # torch and the driver may raise anything
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            log.info("Rank %d failed while %s: %s", self.rank, stage, outcome)
        keys = [f"all_reduce/{stage}/{rank}" for rank in range(self.ranks)]
        self.store.set(keys[self.rank], outcome)
        try:
            self.store.wait(keys, timedelta(seconds=STAGE_SECONDS))
        except DistError:
            raise _stuck(stage) from None
        outcomes = [self.store.get(key).decode() for key in keys]
        for rank, each in enumerate(outcomes):
            if each not in (_YES, _NO):
                raise _StageError(f"rank {rank} failed while {stage}: {each}")
        return _NO not in outcomes
