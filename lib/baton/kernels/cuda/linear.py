"""Linear layers and experts on a GPU: which kernel each weight format takes."""

from collections.abc import Iterable
from functools import partial

import flashinfer
import torch
from torch import Tensor

from baton.kernels import torch_backend
from baton.kernels.cuda.checks import KernelChecks
from baton.kernels.cuda.gemm import Fp8Linear
from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import MatrixStack, TritonLinear
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.fp8 import Fp8Matrix
from baton.kernels.interface import Activation, Expert, ExpertsKernel, LinearKernel
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.kernels.torch_backend import ActivatedLinear, TorchKernels

_FP8_TOLERANCE = 0.1  # of the largest value. Rounding the inputs to FP8 costs about a third of that.


class CudaLinearKernels(TorchKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        self._checks = KernelChecks(device, dtype)

    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        """Where the card has no FP8 GEMM for these scales, Triton's dequantizes the weight."""
        weight = self._stack(Fp8Matrix(values, scales), bias)
        bias = None if weight.bias is None else weight.bias[0]
        fused = Fp8Linear(weight.codes[0], scales.to(self.device, copy=True), bias, self.activation_dtype)
        what = f"FP8 layers of {list(values.shape)} with scales of {list(scales.shape)}"
        if not self._checks.passes(what, self._checks.linear(fused, weight), _FP8_TOLERANCE):
            return self._triton_linear(weight, activation)
        return self._activated(fused, len(values), activation) if activation else fused

    def quantized_linear(
        self, weight: QuantizedMatrix, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel | None:
        return self._triton_linear(self._stack(weight, bias), activation)

    def fused_experts(
        self, experts: Iterable[Expert], local_experts: range, activation: Activation
    ) -> ExpertsKernel | None:
        fused = TritonExperts(experts, local_experts, activation, self.device, self.activation_dtype)
        what = f"Experts of {fused.up.kind} and {fused.down.kind} with {activation}"
        return fused if self._checks.passes(what, self._checks.experts(fused)) else None

    def _stack(self, matrix: Matrix, bias: Tensor | None) -> MatrixStack:
        stack = MatrixStack.like(matrix, bias, 1, self.device, self.activation_dtype)
        stack.put(0, matrix, bias)
        return stack

    def _triton_linear(self, weight: MatrixStack, activation: Activation | None) -> LinearKernel | None:
        fused = TritonLinear(weight, self.activation_dtype, self._num_sms)
        if not self._checks.passes(f"Layers of {weight.kind}", self._checks.linear(fused, weight)):
            return None
        return self._activated(fused, weight.outputs, activation) if activation else fused

    def _activated(self, linear: LinearKernel, outputs: int, activation: Activation) -> ActivatedLinear:
        # FlashInfer's kernels load 16 aligned bytes at a time from each half.
        if activation in ("silu", "gelu_tanh") and not outputs % 16:
            return ActivatedLinear(
                linear, flashinfer.silu_and_mul if activation == "silu" else flashinfer.gelu_tanh_and_mul
            )
        fused, plain = partial(activate, activation), partial(torch_backend.activate, activation)
        passes = self._checks.passes(
            f"Layers of {outputs} outputs with {activation}", self._checks.rowwise(outputs, fused, plain)
        )
        return ActivatedLinear(linear, fused if passes else plain)
