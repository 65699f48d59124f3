"""The activations of MLPs, on their own and for use inside other kernels, and sigmoid gates."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.interface import Activation, ClampedSwiGLU, is_gated

_BLOCK = 1024


def activate(activation: Activation, x: Tensor) -> Tensor:
    """As `torch_backend.activate`, in one launch."""
    outputs = x.shape[1] // (2 if is_gated(activation) else 1)
    result, grid = x.new_empty(len(x), outputs), (len(x) * -(-outputs // _BLOCK),)
    _activate[grid](
        x.contiguous(),
        result,
        OUTPUTS=outputs,
        BLOCK=_BLOCK,
        launch_pdl=has_pdl(x.device),
        **activation_constants(activation),
    )
    return result


def add_gated(x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
    """x += update * sigmoid(gate), with a gate for each row. `x` is contiguous."""
    grid = (len(x) * -(-x.shape[1] // _BLOCK),)
    _add_gated[grid](
        x, update.contiguous(), gate.contiguous(), SIZE=x.shape[1], BLOCK=_BLOCK, launch_pdl=has_pdl(x.device)
    )
    return x


def mul_sigmoid(x: Tensor, gate: Tensor) -> Tensor:
    """x *= sigmoid(gate). `x` is contiguous."""
    _mul_sigmoid[(len(x) * -(-x.shape[1] // _BLOCK),)](
        x, gate.contiguous(), SIZE=x.shape[1], BLOCK=_BLOCK, launch_pdl=has_pdl(x.device)
    )
    return x


def activation_constants(activation: Activation | None) -> dict[str, Any]:
    if isinstance(activation, ClampedSwiGLU):
        return {"ACTIVATION": "clamped", "GATED": True, "ALPHA": activation.alpha, "LIMIT": activation.limit}
    return {"ACTIVATION": activation or "none", "GATED": is_gated(activation), "ALPHA": 0.0, "LIMIT": 0.0}


@triton.jit
def activated(
    x: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """In float32. `x` is the gate of a gated activation, and the others ignore `up`."""
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u), and the constant is 2 * sqrt(2 / pi).
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)) * up
    elif ACTIVATION == "clamped":
        x = tl.minimum(x, LIMIT)
        x = x * tl.sigmoid(x * ALPHA) * (tl.maximum(tl.minimum(up, LIMIT), -LIMIT) + 1.0)
    elif ACTIVATION == "relu2":
        x = tl.maximum(x, 0.0) * x
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def load_activated(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The activation's outputs at these rows and columns, in float32. What is not `inside` is 0."""
    x += rows * OUTPUTS * (2 if GATED else 1) + columns
    first = tl.load(x, inside, 0.0).to(tl.float32)
    up = tl.load(x + OUTPUTS, inside, 0.0).to(tl.float32) if GATED else first
    return activated(first, up, ACTIVATION, ALPHA, LIMIT)


@triton.jit
def row_and_columns(SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's part of a matrix with rows of SIZE. Programs follow the order of memory."""
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _activate(
    x: tl.tensor,
    result: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, columns = row_and_columns(OUTPUTS, BLOCK)
    values = load_activated(x, row, columns, columns < OUTPUTS, OUTPUTS, ACTIVATION, GATED, ALPHA, LIMIT)
    tl.store(result + row * OUTPUTS + columns, values, columns < OUTPUTS)


@triton.jit
def _add_gated(x: tl.tensor, update: tl.tensor, gate: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row, columns = row_and_columns(SIZE, BLOCK)
    at, inside = row * SIZE + columns, columns < SIZE
    gated = tl.load(update + at, inside).to(tl.float32) * tl.sigmoid(tl.load(gate + row).to(tl.float32))
    tl.store(x + at, tl.load(x + at, inside).to(tl.float32) + gated, inside)


@triton.jit
def _mul_sigmoid(x: tl.tensor, gate: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    wait_for_inputs()
    row, columns = row_and_columns(SIZE, BLOCK)
    at, inside = row * SIZE + columns, columns < SIZE
    share = tl.sigmoid(tl.load(gate + at, inside, 0.0).to(tl.float32))
    tl.store(x + at, tl.load(x + at, inside).to(tl.float32) * share, inside)
