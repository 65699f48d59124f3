"""Which path KV takes, and what stands in RDMA's way. A folder stands in for the kernel's view of devices."""

import resource
import subprocess
import sys

import pytest

from baton.protocol.job import KVTransferred
from baton.transfer.transports import rdma
from baton.transfer.transports.path_probe import TrafficCounters, is_due, path_taken
from baton.worker.frontend.metrics import RECENT_HANDOVERS, TransferStats


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(rdma, "ROOT", tmp_path)
    write({"proc/self/status": "Name:\tpython\nCapEff:\t0000000000000000\n"})
    return write


PORT = "sys/class/infiniband/mlx5_0/ports/1"
ON_THE_NODE = {"sys/class/infiniband_verbs/uverbs0/ibdev": "mlx5_0\n", f"{PORT}/state": "4: ACTIVE\n"}
GIVEN = {"dev/infiniband/uverbs0": ""}


def limit(monkeypatch, soft, hard):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    return limits


def test_each_obstacle_is_named_with_its_fix(machine, monkeypatch):
    machine(ON_THE_NODE)
    assert "ask for one under resources.limits" in rdma.obstacle()
    machine(GIVEN | {f"{PORT}/state": "1: DOWN\n"})
    assert "active port" in rdma.obstacle()
    machine(ON_THE_NODE)
    limit(monkeypatch, 64 << 10, 8 << 20)
    assert "8,192 KiB" in rdma.obstacle() and "LimitMEMLOCK=infinity" in rdma.obstacle()
    limits = limit(monkeypatch, 64 << 10, resource.RLIM_INFINITY)
    assert rdma.obstacle() is None and limits[-1] == (resource.RLIM_INFINITY,) * 2


def test_a_process_that_may_lock_any_amount_needs_no_limit(machine, monkeypatch):
    machine(ON_THE_NODE | GIVEN | {"proc/self/status": "CapEff:\t0000000000004000\n"})
    limit(monkeypatch, 64 << 10, 64 << 10)
    assert rdma.obstacle() is None


def test_counters_are_read_in_bytes(machine):
    machine(ON_THE_NODE | GIVEN | {f"{PORT}/counters/port_xmit_data": "25\n"})
    assert rdma.bytes_sent(rdma.active_ports()) == 100


@pytest.mark.parametrize(
    ("tcp", "counted", "same_machine", "path"),
    [
        (1040, None, True, "tcp"),
        (1040, 9999, False, "tcp"),  # a device is no proof that it was used
        (40, 1000, True, "rdma"),
        (40, 0, False, "rdma"),  # some devices have no counter
        (40, 0, True, "shared-memory"),
        (40, None, True, "shared-memory"),
        (40, None, False, None),
    ],
)
def test_the_path_of_a_write(tcp, counted, same_machine, path):
    before = TrafficCounters({3: 5000, 4: 9000}, None if counted is None else 0)
    assert path_taken(1000, before, TrafficCounters({3: 5000, 5: tcp}, counted), same_machine) == path


def test_probes_are_rare_but_never_end():
    assert [writes for writes in range(1, 4097) if is_due(writes)] == [*(2**n for n in range(12)), 3072, 4096]


def test_one_peer_on_tcp_shows_until_it_has_gone():
    traffic, fast = TransferStats(), KVTransferred("nixl", 9000, 0, path="rdma", write_seconds=1)
    traffic.add(KVTransferred("nixl", 0, 0))  # decode had it all cached
    assert traffic.path is None
    for handover in (KVTransferred("nixl", 100, 0, path="tcp", write_seconds=2), fast):
        traffic.add(handover)
    assert (traffic.path, traffic.bytes_per_second) == ("tcp", 50)
    for _ in range(RECENT_HANDOVERS):
        traffic.add(fast)
    assert (traffic.path, traffic.bytes_per_second) == ("rdma", 9000)


@pytest.mark.rdma
@pytest.mark.skipif(bool(rdma.obstacle()), reason="needs an RDMA device")
def test_a_write_through_a_real_device_is_seen_as_rdma():
    script = """
import os, numpy, torch
os.environ["UCX_TLS"] = "ib"
os.environ.pop("UCX_NET_DEVICES")
from baton.config.settings import WorkerSettings
from baton.worker.core.transfer_setup import open_transport
pools = torch.ones(1 << 20, dtype=torch.uint8), torch.zeros(1 << 20, dtype=torch.uint8)
sender, receiver = (open_transport(WorkerSettings(model="", transport="rdma"), pool, True) for pool in pools)
writer = sender.connect("127.0.0.1", receiver.endpoint())
writer.write(numpy.array([[0], [0], [1 << 20]]))
print(writer.path, bool(pools[1].all()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-2:] == ["rdma", "True"]
