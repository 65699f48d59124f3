"""Linear layers that take torch's GEMM for many rows, and Triton's for few. Both read the same weight."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.fusions import ChainedLinear
from baton.kernels.interface import Activation, LinearKernel
from baton.kernels.torch_backend import add_terms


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


class Fp8Linear(GemmLinear, ChainedLinear):
    """Its inputs are rounded to FP8 as well, with a scale for each row, or for each block of one."""

    def __init__(self, triton: TritonLinear, max_triton_rows: int) -> None:
        super().__init__(triton, max_triton_rows)
        assert triton.weight.scales is not None
        self._scales = triton.weight.scales[0].t()
        self._by_block = len(self._scales) > 1

    def product(self, x: Tensor, input_activation: Activation | None = None) -> Tensor:
        values, scales = quantize_rows(x, input_activation, self._by_block)
        result = torch._scaled_mm(
            values, self._values.t(), scales, self._scales, out_dtype=x.dtype, use_fast_accum=not self._by_block
        )
        return add_terms(result[: len(x)], self._bias)

    def after(self, first: LinearKernel, x: Tensor) -> Tensor:
        """The launch that rounds the inputs also applies `first`'s activation, so its result is never stored."""
        if isinstance(first, GemmLinear) and len(x) > first.max_triton_rows and not self.triton.activation:
            return self.product(first.product(x), first.triton.activation)
        return self(first(x))
