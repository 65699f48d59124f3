"""Compiles Triton kernels to machine code for A100, H100 and B200, with no card."""

from types import SimpleNamespace

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

META, BF16 = torch.device("meta"), torch.bfloat16
# What a program may have. sm_86 and sm_89 run the code of sm_80, with less than an A100 has.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path_factory):
    """Launches only compile, and this lists the kernels' names."""
    card, names, run = request.param, set(), JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert binary.asm["cubin"] and f".target sm_{card}" in binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_MEMORY[card]
        assert (binary.metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
        names.add(binary.name)

    stand_in = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", card, 32),
        get_current_device=lambda: f"sm_{card}",
        get_current_stream=lambda _: None,
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(driver, "_active", stand_in)
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return names


def empty(*size, dtype=BF16):
    return torch.empty(size, dtype=dtype, device=META)
