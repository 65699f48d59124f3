"""A worker on a GPU never emulates its WRITEs in silence. Here its pool is in host memory, and NIXL is real.

UCX's TCP with its own PUT turned off leaves only the emulation, as a GPU without GPUDirect or CUDA IPC does.
"""

import re

import pytest
import torch

from baton.config.settings import WorkerSettings
from baton.transfer.transports import nixl, path_probe, rdma
from baton.transfer.transports.base import TransferError
from baton.utils import slow_paths
from baton.utils.errors import BatonError
from baton.worker.core import transfer_setup
from tests.support.pool import TRANSPORTS
from tests.support.rooms import one_range

pytestmark = pytest.mark.skipif("nixl" not in TRANSPORTS, reason="needs NIXL")

SIZE = 1 << 16


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(transfer_setup, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(slow_paths, "_first_details", {})
    monkeypatch.setattr(rdma, "ROOT", tmp_path)
    monkeypatch.setattr(rdma, "exports_dma_buf", lambda _: False)
    monkeypatch.setattr(rdma, "locked_memory_advice", lambda _: None)
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


@pytest.fixture
def only_emulation(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_TCP_PUT_ENABLE", "n")


def add_device(driver):
    files = {
        "dev/infiniband/uverbs0": "",
        "sys/class/infiniband_verbs/uverbs0/ibdev": "nic0\n",
        "sys/class/infiniband/nic0/ports/1/state": "4: ACTIVE\n",
        "sys/class/infiniband/nic0/device/vendor": "",
    }
    for name, text in files.items():
        (rdma.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
        (rdma.ROOT / name).write_text(text)
    (rdma.ROOT / "sys/class/infiniband/nic0/device/driver").symlink_to(rdma.ROOT / "sys/bus/pci/drivers" / driver)


def opened(name, pool=None, receives=False, **settings):
    pool = torch.ones(SIZE, dtype=torch.uint8) if pool is None else pool
    return transfer_setup.open_transport(WorkerSettings(model="", transport=name, **settings), pool, receives)


def after_a_write(name):
    receiver = opened(name, target := torch.zeros(SIZE, dtype=torch.uint8), True)
    writer = opened(name).connect("127.0.0.1", receiver.endpoint())
    assert not target.any(), "a test WRITE touches no page"
    writer.write(one_range(0, 0, SIZE))
    assert target.all()
    return writer


def reported():
    return slow_paths.slow_paths().get("transfer", "")


@pytest.mark.parametrize("name", ["auto", "nixl"])
def test_a_zero_copy_path_is_taken_with_no_report(name):
    assert after_a_write(name).transport == "nixl" and not reported()


def test_auto_takes_tcp_where_ucx_would_emulate_even_if_the_environment_allows_that(only_emulation, monkeypatch):
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    assert after_a_write("auto").transport == "tcp" and not reported(), "with no RDMA device, nothing is faster"
    add_device("mlx5_core")
    monkeypatch.setattr(rdma, "exports_dma_buf", lambda _: True)
    monkeypatch.setenv("UCX_NET_DEVICES", "nic0")
    assert after_a_write("auto").transport == "tcp" and "zero-copy test WRITE failed" in reported()


def test_nixl_emulates_and_reports_it_and_its_path_is_never_rdma(only_emulation, monkeypatch):
    monkeypatch.setattr(path_probe, "path_taken", lambda *_: "rdma")  # as the counters of a device would say
    writer = after_a_write("nixl")
    assert (writer.transport, writer.path) == ("nixl", None) and "UCX emulates the WRITEs" in reported()


def test_auto_takes_tcp_between_a_gpu_and_a_cpu(monkeypatch):
    receiver = opened("auto", receives=True)
    monkeypatch.setattr(transfer_setup, "_is_on_gpu", lambda _: False)
    assert opened("auto").connect("127.0.0.1", receiver.endpoint()).transport == "tcp"


@pytest.mark.parametrize(("on_gpu", "chosen"), [(True, "tcp"), (False, "nixl")])
def test_auto_stages_between_unequal_ranks_on_the_gpus_of_one_machine(monkeypatch, on_gpu, chosen):
    monkeypatch.setattr(transfer_setup, "_is_on_gpu", lambda _: on_gpu)
    receiver = opened("auto", receives=True)
    assert opened("auto").connect("127.0.0.1", receiver.endpoint(), splits_pages=True).transport == chosen


def test_a_peer_that_does_not_answer_its_test_write_is_given_up(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(nixl, "TEST_WRITE_SECONDS", 0.1)
    sender, silent = opened("nixl"), opened("nixl", receives=False)  # It has no progress thread.
    with pytest.raises(TransferError, match="timed out"):
        sender.connect("127.0.0.1", silent.endpoint())
    receiver = opened("nixl", receives=True)
    monkeypatch.setattr(nixl, "TEST_WRITE_SECONDS", 10)
    sender.connect("127.0.0.1", receiver.endpoint()).write(one_range(0, 0, SIZE))


def test_rdma_refuses_a_peer_that_it_would_emulate_for_and_has_no_tcp_to_fall_back_to(only_emulation, monkeypatch):
    add_device("mlx5_core")
    (rdma.ROOT / "sys/module/nvidia_peermem").mkdir(parents=True)
    monkeypatch.setenv("UCX_NET_DEVICES", "nic0")
    sender, receiver = opened("rdma"), opened("rdma", receives=True)
    assert sender.names == ("nixl",)
    with pytest.raises(TransferError, match="GPUDirect RDMA"):
        sender.connect("127.0.0.1", receiver.endpoint())


@pytest.mark.parametrize(
    ("driver", "backend", "missing"),
    [
        ("mlx5_core", "ucx", "nvidia_peermem is not loaded.*DMA-BUF"),
        ("bnxt_en", "ucx", "driver bnxt_en.*provider only for mlx5"),
        ("efa", "ucx", "transfer.backend: libfabric"),
        ("efa", "libfabric", "needs libabsent.so"),
        ("mlx5_core", "libfabric", "is for EFA"),
    ],
)
def test_rdma_refuses_to_start_and_auto_reports_what_is_missing(monkeypatch, driver, backend, missing):
    add_device(driver)
    monkeypatch.setattr(rdma, "_LIBFABRIC_LIBRARIES", {"libabsent.so": "a package"})
    monkeypatch.setenv("UCX_NET_DEVICES", "nic0")
    with pytest.raises(BatonError, match=missing):
        opened("rdma", transfer_backend=backend)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert opened("auto", transfer_backend=backend, host="0.0.0.0").names == ("tcp",)  # A sender opens no listener.
    assert re.search(missing, reported())


def test_nixl_reports_a_device_without_gpudirect():
    add_device("mlx5_core")
    assert opened("nixl").names == ("nixl",) and "no GPUDirect" in reported()


def test_dma_buf_is_enough_but_rdma_needs_a_device_that_ucx_may_use(monkeypatch):
    with pytest.raises(BatonError, match="no RDMA device"):
        opened("rdma")
    add_device("mlx5_core")
    monkeypatch.setattr(rdma, "exports_dma_buf", lambda _: True)
    with pytest.raises(BatonError, match="UCX_NET_DEVICES names no"):
        opened("rdma")
