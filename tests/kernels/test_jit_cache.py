import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from baton.kernels.cuda import jit_cache
from baton.kernels.cuda.jit_cache import limit_build_jobs, share_cache_with_triton

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="FlashInfer is for Linux")]

# FlashInfer reads its variables once, as it is imported. Modes do not stop root, so `access` is told what to say.
SCRIPT = """
import os, sys
from baton.kernels.cuda.jit_cache import use_compiled_modules
real = os.access
os.access = lambda path, *rest, **more: sys.argv[2] == "writable" if path == sys.argv[1] else real(path, *rest, **more)
use_compiled_modules()
from flashinfer.jit.norm import gen_norm_module
print(gen_norm_module().get_library_path())
"""


def test_a_kernel_that_a_writable_cache_was_given_is_loaded_from_there_once_that_is_read_only(tmp_path):
    def kernel(mode):
        variables = {
            "FLASHINFER_WORKSPACE_BASE": str(cache),
            "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
            "TMPDIR": str(tmp_path),
        }
        printed = subprocess.check_output(
            [sys.executable, "-c", SCRIPT, cache, mode], env=os.environ | variables, text=True
        )
        return tmp_path / printed.split()[-1]

    (cache := tmp_path / "cache").mkdir()
    built = kernel("writable")
    built.parent.mkdir(parents=True, exist_ok=True)
    built.touch()
    before = {path: path.stat().st_mtime_ns for path in cache.rglob("*")}
    assert built.is_relative_to(cache) and kernel("read-only") == built
    assert {path: path.stat().st_mtime_ns for path in cache.rglob("*")} == before
    assert list(tmp_path.glob("baton-kernels/**/*.log"))


@pytest.mark.parametrize("writable", [True, False])
def test_triton_keeps_its_kernels_in_the_cache_only_if_that_is_writable(tmp_path, monkeypatch, writable):
    from triton import knobs

    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path))
    for name in "TRITON_HOME", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, "")  # so that it is restored
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "access", lambda *_: writable)
    share_cache_with_triton()
    assert knobs.cache.dir.startswith(str(tmp_path)) == writable


@pytest.mark.parametrize(
    ("given", "cores", "limit_gib", "available_gib", "jobs"),
    [("", 192, 32, 2000, 7), ("", 2.5, 64, 2000, 2), ("", 0.5, 2, 2000, 1), ("x", 64, 0, 16, 3), ("9", 1, 2, 2, 9)],
)
def test_build_jobs_fit_the_limits_unless_the_user_sets_them(monkeypatch, given, cores, limit_gib, available_gib, jobs):
    from flashinfer.jit.cpp_ext import _get_num_workers

    monkeypatch.setenv("MAX_JOBS", given)
    monkeypatch.setattr(jit_cache, "cpu_limit", lambda: cores)
    monkeypatch.setattr(jit_cache, "memory_limit", lambda: limit_gib << 30 or None)
    monkeypatch.setattr(jit_cache.psutil, "virtual_memory", lambda: SimpleNamespace(available=available_gib << 30))
    limit_build_jobs()
    assert _get_num_workers() == jobs
