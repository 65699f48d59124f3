"""Linear layers and experts on a GPU: which kernel each weight format takes."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from baton.kernels import torch_backend
from baton.kernels.cuda.checks import TOLERANCE, KernelChecks
from baton.kernels.cuda.gemm import Fp8Linear, GemmLinear, gemm_scales
from baton.kernels.cuda.triton_kernels.activation import activate, add_gated, mul_sigmoid
from baton.kernels.cuda.triton_kernels.matmul import TritonLinear
from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.mixed_moe import MixedTritonExperts
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.routing import route
from baton.kernels.cuda.triton_kernels.tiles import GpuInfo, Tile, expert_tiles, max_rows_for_triton
from baton.kernels.fp8 import Fp8Matrix
from baton.kernels.fusions import MixedExpert, RouterKernel
from baton.kernels.interface import Activation, Expert, ExpertsKernel, LinearKernel, Routing
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.kernels.torch_backend import ActivatedLinear, TorchKernels

_MAX_TRITON_FP8_ROWS = 64
_FP8_TOLERANCE = 0.1  # of the largest value. Rounding an activation's result to FP8 costs about a third of that.


class CudaLinearKernels(TorchKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._card = GpuInfo.of(device)
        self._num_sms = self._card.num_sms
        self._checks = KernelChecks(device, dtype)

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> LinearKernel:
        if rows := max_rows_for_triton(self._card, *weight.shape):
            triton = TritonLinear(self._stack(weight, bias), self.activation_dtype, self._card, activation)
            if self._gemm_passes(fused := GemmLinear(triton, rows)):
                return fused
        return super().linear(weight, bias, activation)

    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        weight = self._stack(Fp8Matrix(values, scales), bias)
        if (own_scales := gemm_scales(weight, self._card)) is not None:
            triton = TritonLinear(weight, self.activation_dtype, self._card, activation)
            if self._gemm_passes(fused := Fp8Linear(triton, _MAX_TRITON_FP8_ROWS, own_scales)):
                return fused
        return self._triton_linear(weight, activation)

    def quantized_linear(
        self, weight: QuantizedMatrix, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        return self._triton_linear(self._stack(weight, bias), activation)

    def fused_experts(
        self, experts: Iterable[Expert], local_experts: range, activation: Activation
    ) -> ExpertsKernel | None:
        fused = TritonExperts(experts, local_experts, activation, self.device, self.activation_dtype, self._card)
        what = f"Experts of {fused.up.kind} and {fused.down.kind} with {activation}"
        results = self._checks.experts(fused, self._expert_rows(fused.up, fused.down))
        return fused if self._checks.passes(what, results, self._tolerance(fused.up, fused.down)) else None

    def mixed_experts(
        self, experts: Iterable[MixedExpert], local_experts: range, activation: Activation
    ) -> ExpertsKernel | None:
        fused = MixedTritonExperts(experts, local_experts, activation, self.device, self.activation_dtype, self._card)
        weights = [each.weight for each in (*fused.up, *fused.down)]
        what = f"Mixed experts of {' and '.join(sorted({each.kind for each in weights}))} with {activation}"
        results = self._checks.mixed_experts(fused, self._expert_rows(*weights))
        return fused if self._checks.passes(what, results, self._tolerance(*weights)) else None

    def fused_router(
        self, experts: int, dtype: torch.dtype, routing: Routing, correction_bias: Tensor | None
    ) -> RouterKernel | None:
        results = self._checks.router(route, experts, dtype, routing, correction_bias is not None)
        passes = self._checks.passes(f"Routers of {experts} experts with {routing}", results)
        return partial(route, routing=routing, correction_bias=correction_bias) if passes else None

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None or not x.is_contiguous() or not len(x):
            return super().add_gated(x, update, gate)
        return add_gated(x, update, gate)

    def mul_sigmoid(self, x: Tensor, gate: Tensor) -> Tensor:
        return mul_sigmoid(x, gate) if x.is_contiguous() and len(x) else super().mul_sigmoid(x, gate)

    def _stack(self, matrix: Matrix, bias: Tensor | None) -> MatrixStack:
        stack = MatrixStack.like(matrix, bias, 1, self.device, self.activation_dtype)
        stack.put(0, matrix, bias)
        return stack

    def _gemm_passes(self, fused: GemmLinear) -> bool:
        weight, activation, most = fused.triton.weight, fused.triton.activation, fused.max_triton_rows
        counts = [rows for rows in _rows_for_each_tile(fused.triton.tiles) if rows <= most] + [most + 1]
        what, checks = f"GEMMs of {_described(weight, activation)}", self._checks
        if not checks.passes(what, checks.linear(fused, weight, activation, counts)):
            return False
        if isinstance(fused, Fp8Linear) and activation:
            results = checks.fp8_quantization(weight.outputs, activation, fused.by_block)
            return checks.passes(f"The results of {what}", results, _FP8_TOLERANCE)
        return True

    def _triton_linear(self, weight: MatrixStack, activation: Activation | None) -> LinearKernel | None:
        fused = TritonLinear(weight, self.activation_dtype, self._card, activation)
        what = f"Layers of {_described(weight, activation)}"
        results = self._checks.linear(fused, weight, activation, _rows_for_each_tile(fused.tiles))
        return fused if self._checks.passes(what, results) else None

    def _activated(self, linear: LinearKernel, outputs: int, activation: Activation) -> ActivatedLinear:
        fused, plain = partial(activate, activation), partial(torch_backend.activate, activation)
        passes = self._checks.passes(
            f"Layers of {outputs} outputs with {activation}", self._checks.rowwise(outputs, fused, plain)
        )
        return ActivatedLinear(linear, fused if passes else plain)

    def _expert_rows(self, *weights: MatrixStack) -> list[int]:
        return sorted(
            {
                rows
                for it in weights
                for rows in _rows_for_each_tile(expert_tiles(self._card, it.matmul_path(self._card)))
            }
        )

    def _tolerance(self, *weights: MatrixStack) -> float:
        return _FP8_TOLERANCE if self._card.has_fp8 and any(it.element == "fp8" for it in weights) else TOLERANCE


def _described(weight: MatrixStack, activation: Activation | None) -> str:
    return f"{weight.kind} with {activation}" if activation else weight.kind


def _rows_for_each_tile(tiles: tuple[Tile, ...]) -> list[int]:
    """The smallest number of rows that selects each tile."""
    return [1, *(tile.rows + 1 for tile in tiles[:-1])]
