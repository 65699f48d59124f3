import os
import subprocess
import sys

import pytest

from baton.kernels.cuda.jit_cache import share_cache_with_triton

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="FlashInfer is for Linux")]

# FlashInfer reads its variables once, as it is imported. Modes do not stop root, so `access` is told what to say.
SCRIPT = """
import os, sys
from baton.kernels.cuda.jit_cache import adopt_read_only_cache
real = os.access
os.access = lambda path, *rest, **more: sys.argv[2] == "writable" if path == sys.argv[1] else real(path, *rest, **more)
adopt_read_only_cache()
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
