"""Reads this process's CPU and memory limits. In a container they come from cgroups, and not from the host."""

import os
import sys
from pathlib import Path, PurePosixPath

_NO_MEMORY_LIMIT = 1 << 60  # cgroup v1 says "none" with a number near 2**63


def cpu_limit(root: Path = Path("/")) -> float:
    """The usable cores: the minimum of the affinity mask and the quota of each enclosing cgroup."""
    limits: list[float] = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _cgroup_folders(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # no quota is "max" or -1
            limits.append(int(words[0]) / int(words[1]))
    return float(min(limits))


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest memory limit of the enclosing cgroups in bytes, or None if there is none."""
    names = ("memory.max", "memory.limit_in_bytes")
    words = [word for group in _cgroup_folders(root, "memory") for name in names for word in _words(group / name)]
    return min((int(word) for word in words if word.isdecimal() and int(word) < _NO_MEMORY_LIMIT), default=None)


def _cgroup_folders(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, as far up as they are mounted."""
    paths = {}  # by file system type
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split()[0], system.split()[-1].split(",")
        if kind == "cgroup2" or controller in options:
            shown, point = mount.split()[3:5]
            own = paths.get(kind, PurePosixPath(shown))
            inner = own.relative_to(shown) if own.is_relative_to(shown) else PurePosixPath()
            folders += [root / point.lstrip("/") / group for group in (inner, *inner.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
