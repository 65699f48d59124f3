"""torch's FP8 GEMM, for GPUs."""

import torch
from torch import Tensor

from baton.kernels.cuda.triton_kernels.matmul import MatrixStack
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.torch_backend import add_terms


class Fp8Linear:
    """Its inputs are rounded to FP8 as well, with a scale for each row, or for each block of one."""

    def __init__(self, weight: MatrixStack, dtype: torch.dtype) -> None:
        assert weight.scales is not None
        self.weight, self._dtype, self._by_block = weight, dtype, weight.scales.shape[2] > 1
        self._values, self._scales = weight.codes[0].t(), weight.scales[0].t()
        self._bias = None if weight.bias is None else weight.bias[0]

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        values, scales = quantize_rows(x, by_block=self._by_block)
        result = torch._scaled_mm(
            values, self._values, scales, self._scales, out_dtype=self._dtype, use_fast_accum=not self._by_block
        )
        return add_terms(result[: len(x)], self._bias, addend)

    def rows(self, indices: Tensor) -> Tensor:
        return self.weight.dequantize(0, self._dtype, indices)
