"""KV transfer from and to a GPU's memory."""

import numpy as np
import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.transfer.transports import rdma
from baton.utils import slow_paths
from baton.worker.core.kv_memory import StagedMemory
from baton.worker.core.transfer_setup import open_transport
from tests.support.pool import TRANSPORTS
from tests.support.rooms import one_range
from tests.support.staging import UNITS, check_a_broken_fill, check_read_and_fill

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]

BUSY_CYCLES = 400_000_000  # about 0.2 s


@pytest.mark.parametrize("unit", UNITS)
def test_staged_ranges_cross_in_order_and_touch_nothing_else(unit):
    check_read_and_fill("cuda", unit)


def test_no_copy_is_left_in_flight_when_a_fill_breaks():
    def delay(memory):
        with torch.cuda.stream(memory._stream):
            torch.cuda._sleep(BUSY_CYCLES)

    check_a_broken_fill("cuda", before_last_copy=delay)


def test_staging_is_pinned_and_does_not_wait_for_a_step():
    memory, pinned = StagedMemory(torch.ones(1 << 20, dtype=torch.uint8).cuda()), []

    def read():
        memory.read(
            np.array([0]),
            np.array([memory.size]),
            lambda pieces: pinned.append(torch.frombuffer(pieces[0], dtype=torch.uint8).is_pinned()),
        )

    read()  # allocates the buffers, and loads the kernels
    torch.cuda._sleep(5 * BUSY_CYCLES)
    read()
    assert not torch.cuda.current_stream().query() and pinned == [True, True]


@pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")
@pytest.mark.parametrize(("name", "chosen"), [("auto", "tcp"), ("nixl", "nixl")])
def test_without_cuda_ipc_or_gpudirect_auto_stages_and_nixl_reports(monkeypatch, name, chosen):
    monkeypatch.setenv("UCX_TLS", "tcp,cuda_copy")
    monkeypatch.setattr(slow_paths, "_first_details", {})
    monkeypatch.setattr(rdma, "active_ports", list)
    source, target = (torch.full([1 << 20], value, dtype=torch.uint8).cuda() for value in (1, 0))
    settings = WorkerSettings(model="", transport=name)
    sender, receiver = open_transport(settings, source, False), open_transport(settings, target, True)
    writer = sender.connect("127.0.0.1", receiver.endpoint())
    writer.write(one_range(0, 0, len(source)))
    assert target.all() and (writer.transport, writer.path) == (chosen, "tcp")
    assert ("UCX emulates" in slow_paths.slow_paths().get("transfer", "")) == (name == "nixl")
