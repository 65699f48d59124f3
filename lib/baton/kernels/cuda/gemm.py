"""torch's FP8 GEMM, for GPUs."""

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.fp8 import BLOCK, FP8_MAX, dequantize, quantize
from baton.kernels.torch_backend import add_terms

_ROW_MULTIPLE = 4  # that cuBLAS wants of a GEMM with scales by block


class Fp8Linear:
    """Its inputs are rounded to FP8 as well, with a scale for each row, or for each block of one."""

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._values, self._scales, self._bias, self._dtype = values, scales.t().contiguous(), bias, dtype

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        rows, blocks = len(x), len(self._scales)
        if blocks > 1:
            x = functional.pad(x, (0, 0, 0, -rows % _ROW_MULTIPLE))
        parts = x.unflatten(1, (blocks, BLOCK if blocks > 1 else -1))
        scales = parts.abs().amax(2, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
        by_row = scales[:, :, 0].t().contiguous().t() if blocks > 1 else scales[:, 0]
        inputs = quantize(parts, scales).flatten(1)
        result = torch._scaled_mm(inputs, self._values.t(), by_row, self._scales, out_dtype=self._dtype)[:rows]
        return add_terms(result, self._bias, addend)

    def rows(self, indices: Tensor) -> Tensor:
        return dequantize(self._values[indices], self._scales.t()[indices], self._dtype)
