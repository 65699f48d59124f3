"""What `transport: auto` gives to UCX, and what it chooses for each peer."""

import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.transfer.transports import procfs
from baton.transfer.transports.auto import AutoTransport, ucx_devices
from baton.transfer.transports.base import TransferError
from baton.worker.core.transfer_setup import open_transport
from tests.support.network import private_network
from tests.support.pool import TRANSPORTS, eventually
from tests.support.rooms import one_range

pytestmark = pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")

RDMA = ["mlx5_0:1", "mlx5_1:1"]
SIZE = 4096


@pytest.mark.parametrize(
    ("requested", "devices"),
    [
        ("", RDMA),
        ("all", RDMA),
        ("eth0", []),
        ("eth0,mlx5_1:1", ["mlx5_1:1"]),
        ("mlx5_0", ["mlx5_0:1"]),
        ("^mlx5_0:1,docker0", ["mlx5_1:1"]),
    ],
)
def test_ucx_gets_only_rdma_devices_and_loopback_whatever_is_requested(requested, devices):
    assert ucx_devices(RDMA, requested, local_peers=False) == devices
    assert ucx_devices(RDMA, requested, local_peers=True) == [*devices, "lo"]


def opened(kind, pool, receives):
    """A list stands for an `auto` worker with those devices. Its NIXL is real, and runs on loopback."""
    if isinstance(kind, str):
        return open_transport(WorkerSettings(model="", transport=kind), pool, receives)
    return AutoTransport(opened("nixl", pool, receives), opened("tcp", pool, receives), kind)


def transport_of_a_write(sender, target, receiver):
    writer = sender.connect("127.0.0.1", receiver.endpoint())
    writer.write(one_range(0, 0, SIZE))
    assert target.all()
    return writer.transport


@pytest.mark.parametrize(
    ("prefill", "decode", "same_machine", "chosen"),
    [
        ("auto", "auto", True, "nixl"),
        ("auto", "auto", False, "tcp"),
        (RDMA, RDMA, False, "nixl"),
        (RDMA, ["lo"], False, "tcp"),
        (RDMA, "tcp", False, "tcp"),  # as a pod with no RDMA device has it
        ("tcp", RDMA, False, "tcp"),
        ("auto", "nixl", True, "nixl"),
        ("nixl", "auto", True, "nixl"),
    ],
)
def test_workers_that_would_choose_differently_still_pair(monkeypatch, prefill, decode, same_machine, chosen):
    sender, target = opened(prefill, torch.ones(SIZE, dtype=torch.uint8), False), torch.zeros(SIZE, dtype=torch.uint8)
    if not same_machine:
        monkeypatch.setattr(procfs, "machine_id", lambda: "another")
    assert transport_of_a_write(sender, target, opened(decode, target, True)) == chosen


def test_a_peer_on_another_rdma_fabric_is_reached_over_tcp(monkeypatch):
    def unreachable(*_):
        raise TransferError("no route")

    sender, target = opened(RDMA, torch.ones(SIZE, dtype=torch.uint8), False), torch.zeros(SIZE, dtype=torch.uint8)
    monkeypatch.setattr(sender._nixl, "connect", unreachable)
    assert transport_of_a_write(sender, target, opened(RDMA, target, True)) == "tcp"


def test_a_back_end_that_listens_on_the_network_all_the_same_is_closed(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr("baton.worker.core.transfer_setup.ucx_devices", lambda *_: ["all"])
    with private_network() as network, (host := network.add_host()).entered():
        eventually(lambda: "state UP" in host.run(f"ip link show {host.DEVICE}"))  # or UCX would pass it over
        assert opened("auto", torch.zeros(SIZE, dtype=torch.uint8), True).names == ("tcp",)
        assert host.listeners() == set()
