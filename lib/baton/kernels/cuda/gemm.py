"""Linear layers that take torch's GEMM for many rows, and Triton's for few. Both read the same weight."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.matrix_stack import MAX_FAST_ACCUMULATION_INPUTS, MatrixStack
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo
from baton.kernels.fp8 import BLOCK
from baton.kernels.fusions import ActivationFusingLinear
from baton.kernels.interface import Activation, LinearKernel
from baton.kernels.torch_backend import add_terms

_SIZE_MULTIPLE = 16
_BLOCKS_SINCE_CUDA = 12, 9


class GemmLinear:
    """For a weight in 16 bits."""

    def __init__(self, triton: TritonLinear, max_triton_rows: int) -> None:
        self.triton, self.max_triton_rows, weight = triton, max_triton_rows, triton.weight
        self._values, self._bias = weight.codes[0], None if weight.bias is None else weight.bias[0]

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        if 0 < len(x) <= self.max_triton_rows:
            return self.triton(x, addend)
        result = add_terms(self.product(x), addend)
        return activate(self.triton.activation, result) if self.triton.activation else result

    def product(self, x: Tensor) -> Tensor:
        """With the bias, and without the activation."""
        return functional.linear(x, self._values, self._bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.triton.rows(indices)


class Fp8Linear(GemmLinear, ActivationFusingLinear):
    """W8A8: it quantizes its inputs to FP8, with a scale for each token or for each block of a token."""

    def __init__(self, triton: TritonLinear, max_triton_rows: int, scales: Tensor) -> None:
        """`scales` comes from `gemm_scales`."""
        super().__init__(triton, max_triton_rows)
        self._scales, self.by_block = scales, len(scales) > 1
        self._fast = not self.by_block and triton.weight.inputs <= MAX_FAST_ACCUMULATION_INPUTS

    def product(self, x: Tensor, input_activation: Activation | None = None) -> Tensor:
        values, scales = quantize_rows(x, input_activation, self.by_block)
        result = torch._scaled_mm(
            values, self._values.t(), scales, self._scales, out_dtype=x.dtype, use_fast_accum=self._fast
        )
        return add_terms(result[: len(x)], self._bias)

    def chain(self, first: LinearKernel, x: Tensor) -> Tensor:
        """self(first(x)), with `first`'s activation fused into this layer's FP8 quantization."""
        if isinstance(first, GemmLinear) and len(x) > first.max_triton_rows and not self.triton.activation:
            return self.product(first.product(x), first.triton.activation)
        return self(first(x))


def gemm_scales(weight: MatrixStack, card: GpuInfo) -> Tensor | None:
    """An FP8 weight's scales as `_scaled_mm` takes them. None if it has no GEMM for the weight on this card."""
    assert weight.scales is not None
    scales = weight.scales[0]
    if not card.has_fp8 or weight.outputs % _SIZE_MULTIPLE or weight.inputs % _SIZE_MULTIPLE:
        return None
    if scales.shape[1] == 1:
        return scales.t()
    # cuBLAS reads the scales of a row four at a time, and some releases of torch refuse any padding.
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if card.capability != 90 or cuda < _BLOCKS_SINCE_CUDA or weight.outputs % BLOCK or weight.inputs % (4 * BLOCK):
        return None
    if not scales[::BLOCK].repeat_interleave(BLOCK, 0).equal(scales):  # A shard or a fused part starts inside a block.
        return None
    return scales[::BLOCK].contiguous().t()
