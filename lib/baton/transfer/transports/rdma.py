"""What this process can see of RDMA: devices, their drivers and counters, GPUDirect, and the locked-memory limit."""

import ctypes
import importlib.util
import os
import resource
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
LEAST_LOCKED_BYTES = 1 << 30  # runtimes default to 64 KiB or 8 MiB, and a KV pool is pinned whole
_CAP_IPC_LOCK = 1 << 14
_COUNTERS = {"counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1}  # bytes in a unit. EFA has only the second.
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem")
_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
_LIBFABRIC_LIBRARIES = {"libfabric.so.1": "AWS's EFA installer", "libhwloc.so.15": "the package libhwloc15"}


def active_ports() -> list[Path]:
    """A container sees its node's devices in /sys, even those that it was not given."""
    ports = []
    for verbs in sorted(ROOT.glob("sys/class/infiniband_verbs/uverbs*")):
        with suppress(OSError):
            if os.access(ROOT / "dev/infiniband" / verbs.name, os.R_OK | os.W_OK):
                device = ROOT / "sys/class/infiniband" / (verbs / "ibdev").read_text().strip()
                ports += [port for port in device.glob("ports/*") if (port / "state").read_text().startswith("4:")]
    return ports


def ucx_name(port: Path) -> str:
    """As in UCX_NET_DEVICES: mlx5_0:1."""
    return f"{port.parents[1].name}:{port.name}"


def bytes_sent(ports: list[Path]) -> int:
    """By every process of the machine."""
    total = 0
    for port in ports:
        for name, unit in _COUNTERS.items():
            with suppress(OSError, ValueError):
                total += unit * int((port / name).read_text())
    return total


def obstacle() -> str | None:
    """Why RDMA cannot work here, and the fix."""
    if active_ports():
        return locked_memory_advice(LEAST_LOCKED_BYTES)
    if any(ROOT.glob("dev/infiniband/uverbs*")):
        return "No RDMA device that this user may open has an active port. Check the link, and /dev/infiniband's modes."
    return "There is no RDMA device in /dev/infiniband. In a pod, ask for one under resources.limits."


def missing_provider(port: Path, backend: str, variant: str) -> str | None:
    """Why this back end of the NIXL package `variant` cannot drive the port."""
    device = port.parents[1]
    driver = link.resolve().name if (link := device / "device/driver").is_symlink() else "of a software device"
    if backend == "libfabric":
        other = f"{device.name} has the driver {driver}, and NIXL's libfabric back end is for EFA. Use ucx."
        return missing_library(backend) if driver == "efa" else other
    if driver.startswith("mlx5") or not _bundles_libibverbs(variant):
        return None
    fix = "Set transfer.backend: libfabric." if driver == "efa" else "Build NIXL and UCX against the image's rdma-core."
    return f"{device.name} has the driver {driver}, and NIXL's wheel has a verbs provider only for mlx5. {fix}"


def _bundles_libibverbs(variant: str) -> bool:
    """The image's providers register with the image's libibverbs, so a bundled one never sees them."""
    spec = importlib.util.find_spec(variant)
    return bool(spec and spec.origin and any(Path(spec.origin).parents[1].glob(f"{variant}.libs/libibverbs*")))


def missing_library(backend: str) -> str | None:
    for name, source in _LIBFABRIC_LIBRARIES.items() if backend == "libfabric" else ():
        try:
            ctypes.CDLL(name)
        except OSError:
            return f"NIXL's libfabric back end needs {name}, which comes with {source}."
    return None


def missing_gpudirect(gpu: int) -> str | None:
    """Why no RDMA device can reach this GPU's memory. If None, only a test WRITE proves that one can."""
    modules = [ROOT / "sys/module" / name for name in _PEER_MEMORY_MODULES]
    if any(path.exists() for path in [*modules, ROOT / "sys/kernel/mm/memory_peers/nv_mem"]) or exports_dma_buf(gpu):
        return None
    return (
        "There is no GPUDirect RDMA: the kernel module nvidia_peermem is not loaded, and the GPU's driver does not "
        "offer DMA-BUF. Load that module, or use NVIDIA's open kernel modules on Linux 5.12 or later."
    )


def exports_dma_buf(gpu: int) -> bool:
    """CUDA must have been initialised."""
    cuda, device, supported = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    failed = cuda.cuDeviceGet(ctypes.byref(device), gpu) or cuda.cuDeviceGetAttribute(
        ctypes.byref(supported), _CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, device
    )
    return not failed and bool(supported.value)


def locked_memory_advice(needed_bytes: int) -> str | None:
    """None if the limit is enough. It first raises the soft limit as far as it may."""
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if limit == resource.RLIM_INFINITY or limit >= needed_bytes or _may_lock_any_amount():
        return None
    return (
        f"The locked-memory limit (ulimit -l) is {limit >> 10:,} KiB, too low for RDMA to pin the KV pool. "
        "Set LimitMEMLOCK=infinity in the systemd unit of the node's container runtime, and restart that."
    )


def _may_lock_any_amount() -> bool:
    fields = dict(line.split(":", 1) for line in (ROOT / "proc/self/status").read_text().splitlines())
    return bool(int(fields["CapEff"], 16) & _CAP_IPC_LOCK)
