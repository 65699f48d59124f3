import os
import tempfile
from pathlib import Path

import pytest

from baton.engine.kernels import workspace


@pytest.mark.parametrize("writable", [True, False])
def test_kernels_in_a_read_only_cache_are_used_from_a_copy(tmp_path, monkeypatch, writable):
    (kernel := tmp_path / "cache/.cache/flashinfer/90a/decode.so").parent.mkdir(parents=True)
    kernel.write_text("compiled")
    monkeypatch.setenv("FLASHINFER_WORKSPACE_BASE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "access", lambda *_: writable)  # modes do not stop root
    workspace.make_writable()
    used = Path(os.environ["FLASHINFER_WORKSPACE_BASE"], ".cache/flashinfer/90a/decode.so")
    assert (used == kernel, used.read_text(), used.stat().st_mtime) == (writable, "compiled", kernel.stat().st_mtime)
