"""Each Triton kernel compiles to machine code for A100, H100 and B200, at the sizes of real models. No card is needed.

The kernels are reached through their callers, on tensors with no memory, so what compiles is what a step launches.
"""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton", reason="pip install --no-deps triton")
pytest.importorskip("flashinfer", reason="pip install --no-deps flashinfer-python==0.6.18.post1")

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from baton.kernels.cuda.attention import AttentionResources, TritonAttention
from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import TILES, MatrixStack, TritonLinear
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.fp8 import FP8
from baton.kernels.interface import AttentionParams, AttentionShape, ClampedSwiGLU
from baton.kernels.metadata import attention_metadata
from baton.kernels.recurrent import RecurrentShape, StateMetadata
from tests.support.triton_cases import random_experts, random_matrix, random_recurrent_layer

pytestmark = pytest.mark.slow

META, BF16 = torch.device("meta"), torch.bfloat16
# What a program may have. sm_86 and sm_89 run the code of sm_80, with less than an A100 has.
SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path_factory):
    """Launches only compile, and this lists the kernels' names."""
    card, names, run = request.param, set(), JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        binary = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert binary.asm["cubin"] and f".target sm_{card}" in binary.asm["ptx"]
        assert binary.metadata.shared <= SHARED_MEMORY[card]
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


@pytest.mark.parametrize(("kind", "rows"), [("int4 with zeros", 1), ("nvfp4", 64), ("int8 by row", 2048)])
def test_a_linear_layer(compiled, kind, rows):
    with META:
        weight = MatrixStack.like(random_matrix(kind, 4096, 14336, BF16), None, 1, META, BF16)
    TritonLinear(weight, BF16, num_sms=132)(empty(rows, 14336))
    activate("relu2", empty(rows, 4096))
    assert compiled == {"_matmul", "_activate", *["_sum_parts"] * (rows <= 64)}


@pytest.mark.parametrize(
    ("kind", "hidden", "inner", "activation", "tile"),
    [
        ("mxfp4", 2880, 2880, ClampedSwiGLU(1.702, 7.0), TILES[0]),  # gpt-oss
        ("fp8 by block", 7168, 2048, "silu", TILES[1]),  # DeepSeek V3
        ("plain", 2048, 768, "gelu_tanh", TILES[2]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_experts(compiled, kind, hidden, inner, activation, tile):
    with META:
        experts = random_experts(kind, 1, hidden, inner, activation, kind == "mxfp4", BF16) * 128
    fused = TritonExperts(experts, range(128), activation, META, BF16)
    fused(empty(9, hidden), empty(9, 4, dtype=torch.float32), empty(9, 4, dtype=torch.int64), tile)
    assert compiled == {"_sort_pairs", "_matmul", "_sum_parts"}


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        (
            AttentionShape(32, 32, 96, 16, frozenset({AttentionParams(2047, soft_cap=30, sinks=True)})),
            1,
        ),  # Phi-3's heads
        (AttentionShape(32, 1, 320, 16, frozenset({AttentionParams(value_size=256)}), planes=1), 40),  # Mistral 4
        (AttentionShape(16, 1, 576, 16, frozenset({AttentionParams(value_size=512)}), True, 1), 40),  # DeepSeek, in FP8
    ],
    ids=["96", "320", "576"],
)
def test_attention(compiled, shape, tokens):
    attention, (params,) = TritonAttention(shape, AttentionResources(BF16, empty(0), 132), tokens == 1), shape.params
    attention.plan(attention_metadata([0], [tokens], [range(-(-tokens // 16))], 16))
    pages = empty(9, shape.planes, shape.kv_heads, 16, shape.head_size, dtype=FP8 if shape.fp8 else BF16)
    rotary = empty(99, 96, dtype=torch.float32) if shape.planes == 2 else None
    queries = attention.store(empty(tokens, shape.qkv_size), pages, rotary)
    attention.attend(queries, pages, params, sinks=empty(32, dtype=torch.float32) if params.sinks else None)
    assert compiled == {"_store", "_attend", "_merge"}


@pytest.mark.parametrize(
    ("shape", "groups", "delta"),
    [(RecurrentShape(16, 128, 64, 4), 8, False), (RecurrentShape(2, 128, 128, 4), 16, True)],
    ids=["Nemotron-H", "Qwen3-Next"],
)
def test_a_recurrent_layer(compiled, shape, groups, delta):
    kernel = TritonRecurrent(3, META)
    kernel.plan(StateMetadata(*(torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 3], [0, 1], [0, -1, 1]))))
    states = empty(2, groups, shape.state_size, dtype=torch.float32)
    kernel(*random_recurrent_layer(shape, groups, 3, delta, BF16, META), states)
    assert compiled == {"_convolve", "_scan_token", "_scan_chunks", "_norm_and_store_history"}
