"""What this process can see of RDMA: its devices, their counters, and the limit on the memory that they may pin."""

import os
import resource
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
LEAST_LOCKED_BYTES = 1 << 30  # runtimes default to 64 KiB or 8 MiB, and a KV pool is pinned whole
_CAP_IPC_LOCK = 1 << 14
_COUNTERS = {"counters/port_xmit_data": 4, "hw_counters/tx_bytes": 1}  # bytes in a unit. EFA has only the second.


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
