"""The activations of MLPs, on their own and for use inside a matrix product."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.interface import Activation, ClampedSwiGLU, is_gated

_BLOCK = 1024


def activate(activation: Activation, x: Tensor) -> Tensor:
    """As `torch_backend.activate`, in one launch."""
    outputs = x.shape[1] // (2 if is_gated(activation) else 1)
    result, grid = x.new_empty(len(x), outputs), (len(x), triton.cdiv(outputs, _BLOCK))
    _activate[grid](x.contiguous(), result, OUTPUTS=outputs, BLOCK=_BLOCK, **activation_constants(activation))
    return result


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
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < OUTPUTS
    x += row * OUTPUTS * (2 if GATED else 1) + columns
    first = tl.load(x, inside, 0.0).to(tl.float32)
    up = tl.load(x + OUTPUTS, inside, 0.0).to(tl.float32) if GATED else first
    tl.store(result + row * OUTPUTS + columns, activated(first, up, ACTIVATION, ALPHA, LIMIT), inside)
