import os
import subprocess
import sys

import pytest

from baton.utils.cgroups import cpu_limit, memory_limit
from tests.support.folders import write_folder

V2 = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 20 0:27 {0} /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 {0} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "33 20 0:29 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "4:cpu,cpuacct:/pod/main\n3:cpuset:/other\n2:memory:/pod/main\n0::/\n"
GIB = 1 << 30


def v1(group, quota, memory):
    return {
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def v2(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "cores", "memory"),
    [
        pytest.param("0::/\n", V2, v2(".", 150000, 2 * GIB), 1.5, 2 * GIB, id="v2 in a container"),
        pytest.param("0::/\n", V2, v2(".", "max", "max"), 64, None, id="v2 without limits"),
        pytest.param("0::/\n", V2, v2(".", 9900000, "max"), 64, None, id="v2 quota above the affinity"),
        pytest.param(
            "0::/pod/main\n",
            V2,
            v2("pod", 50000, 4 * GIB) | v2("pod/main", 200000, GIB) | v2("other", 1000, 1),
            0.5,
            GIB,
            id="v2 nested",
        ),
        pytest.param(V1_GROUPS, V1.format("/pod/main"), v1(".", 150000, 2 * GIB), 1.5, 2 * GIB, id="v1 in a container"),
        pytest.param(V1_GROUPS, V1.format("/"), v1("pod/main", -1, 2**63 - 4096), 64, None, id="v1 without limits"),
        pytest.param(
            V1_GROUPS,
            V1.format("/"),
            v1("pod", 300000, GIB) | v1("pod/main", -1, 2**63 - 4096) | v1("other", 1000, 1),
            3,
            GIB,
            id="v1 nested",
        ),
    ],
)
def test_cgroups(tmp_path, monkeypatch, groups, mounts, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    mounts = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts
    write_folder(tmp_path / "proc/self", {"cgroup": groups.encode(), "mountinfo": mounts.encode()})
    write_folder(tmp_path / "sys/fs/cgroup", {name: f"{value}\n".encode() for name, value in files.items()})
    assert (cpu_limit(tmp_path), memory_limit(tmp_path)) == (cores, memory)


def test_a_system_without_cgroups_or_affinity(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert (cpu_limit(tmp_path), memory_limit(tmp_path)) == (os.cpu_count(), None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")
def test_a_pinned_process_has_one_core():
    script = (
        "import os; from baton.utils.cgroups import cpu_limit\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); assert 0 < cpu_limit() <= 1"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
