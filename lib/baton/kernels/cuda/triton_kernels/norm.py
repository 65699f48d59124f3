"""RMS norm, fused with the addition to the residual stream before it."""

import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.triton_kernels.dependent_launch import has_pdl, wait_for_inputs
from baton.kernels.interface import RMSNormParams


def add_norm(residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
    """As `Kernels.add_norm`."""
    rows, size = residual.shape
    result, block = residual.new_empty(rows, size), triton.next_power_of_2(size)
    _add_norm[(rows,)](
        residual,
        update,
        result,
        norm.weight,
        residual.stride(0),
        0 if update is None else update.stride(0),
        float(norm.eps),
        float(norm.update_scale),
        float(norm.plus_one),
        SIZE=size,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
        launch_pdl=has_pdl(residual.device),
    )
    return result


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    residual_stride: tl.tensor,
    update_stride: tl.tensor,
    eps: tl.tensor,
    update_scale: tl.tensor,
    weight_offset: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < SIZE
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32) + weight_offset
    wait_for_inputs()
    residual += row * residual_stride + columns
    x = tl.load(residual, inside, 0.0)
    if update is not None:
        added = tl.load(update + row * update_stride + columns, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + added * update_scale).to(x.dtype)
        tl.store(residual, x, inside)
    wide = x.to(tl.float32)
    tl.store(result + row * SIZE + columns, wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + eps) * gain, inside)
