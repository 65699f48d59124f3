"""The fast all-reduce between real processes. Each rank runs this file as a script."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from baton.kernels.cuda.symmetric_memory import SymmetricMemory
from baton.layers.all_reduce import BUFFER_BYTES, fully_connected
from baton.layers.parallel import TensorParallelGroup
from baton.utils.slow_paths import slow_paths

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

HIDDEN = 4096


def run_ranks(ranks, gpus, **environment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        places = [listener.fileno(), *[listener.getsockname()[1]] * (ranks - 1)]
        processes = [
            subprocess.Popen(
                [sys.executable, __file__, *map(str, (rank, ranks, gpus, place))],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment,
                pass_fds=[] if rank else [place],
            )
            for rank, place in enumerate(places)
        ]
    try:
        assert [each.wait(60) for each in processes] == [0] * ranks
    finally:
        for each in processes:
            each.kill(), each.wait()


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_on_their_own_gpus(ranks):
    if not fully_connected(SymmetricMemory(torch.device("cuda")).nvlinks(), ranks):
        pytest.skip(f"needs {ranks} GPUs that NVLink joins")
    run_ranks(ranks, gpus=ranks)


def test_two_ranks_that_share_a_gpu():
    """NCCL refuses that, so Gloo is the reference. The kernels take turns, and no byte crosses a link."""
    run_ranks(2, gpus=1, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")


def be_a_rank(rank, ranks, gpus, place):
    torch.cuda.set_device(device := torch.device("cuda", rank % gpus))
    tp = TensorParallelGroup(rank, ranks)
    tp.connect(device if gpus == ranks else torch.device("cpu"), place if rank else socket.socket(fileno=place))
    if gpus < ranks:
        SymmetricMemory.nvlinks = lambda _: [[1] * ranks] * ranks
    tp.min(0, device)
    tp.enable_fast_all_reduce(device)
    assert tp.fast_all_reduce, slow_paths()

    def messages(rows):
        """This rank's, and the sum of all."""
        parts = torch.randint(-8, 9, (ranks, rows, HIDDEN), device=device, dtype=torch.bfloat16)
        return parts[rank], parts.sum(0)

    torch.manual_seed(0)
    x, total = messages(BUFFER_BYTES // (2 * HIDDEN) + 1)
    assert tp.fast_all_reduce(x) is None and tp.all_reduce(x).equal(total)
    for rows in 1, 100:
        x, _ = messages(rows)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            first, second = tp.all_reduce(x), tp.all_reduce(-x)
        assert first is not x
        for _ in range(3):
            own, total = messages(rows)
            x.copy_(own)
            graph.replay()
            assert first.equal(total) and second.equal(-total)
    tp.min(0, device)


if __name__ == "__main__":
    be_a_rank(*map(int, sys.argv[1:]))
    os._exit(0)  # as a worker's ranks do
