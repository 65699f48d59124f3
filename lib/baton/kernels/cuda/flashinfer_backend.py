"""The GPU back end: FlashInfer's kernels where it has them, torch's matrix products, and Triton for the rest."""

from collections.abc import Iterable, Sequence
from functools import partial

import flashinfer
import torch
from torch import Tensor

from baton.kernels import torch_backend
from baton.kernels.cuda.attention import (
    AttentionResources,
    CudaAttention,
    attention_kind,
    fixed_indices,
    rms_norm,
    workspace_bytes,
)
from baton.kernels.cuda.checks import KernelChecks
from baton.kernels.cuda.gemm import Fp8Linear
from baton.kernels.cuda.triton_kernels.activation import activate
from baton.kernels.cuda.triton_kernels.matmul import MatrixStack, TritonLinear
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.device import upload
from baton.kernels.fp8 import Fp8Matrix
from baton.kernels.interface import Activation, AttentionShape, Expert, ExpertsKernel, LinearKernel, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.kernels.sampling import SortingFilters
from baton.kernels.self_test import KernelMismatchError
from baton.kernels.torch_backend import ActivatedLinear, TorchKernels
from baton.utils.errors import BatonError

_CHECKED_VOCABULARY = 4096  # under 2,048, top-p takes another kernel than real models do
_FP8_TOLERANCE = 0.1  # of the largest value. Rounding the inputs to FP8 costs about a third of that.


class FlashInferKernels(TorchKernels):
    name = "flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BatonError(f"FlashInfer computes in bfloat16 or float16, not {str(dtype).removeprefix('torch.')}")
        super().__init__(device, dtype)
        self._num_sms = num_sms = torch.cuda.get_device_properties(device).multi_processor_count
        workspace = torch.zeros(workspace_bytes(shape, num_sms), dtype=torch.uint8, device=device)
        self._resources = AttentionResources(dtype, workspace, num_sms)
        self._attention: dict[tuple[type[CudaAttention], AttentionShape, int, bool], CudaAttention] = {}
        self._checks = KernelChecks(device, dtype)
        self._check_filters()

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

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        if update is None:
            return rms_norm(residual, norm)
        if norm.update_scale != 1:
            update.mul_(norm.update_scale)
        fused = flashinfer.gemma_fused_add_rmsnorm if norm.plus_one else flashinfer.fused_add_rmsnorm
        fused(update, residual, norm.weight, norm.eps)
        return update

    def attention(self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0) -> CudaAttention:
        tokens, sequences = len(metadata.positions), len(metadata.kv_lengths)
        kind, decode = attention_kind(shape, tokens, sequences, self._num_sms), tokens == sequences
        if not (attention := self._attention.get(key := (kind, shape, group, decode))):
            attention = self._attention[key] = kind(shape, self._resources, decode)
        attention.plan(metadata)
        return attention

    def fixed_attention(self, shape: AttentionShape, sizes: Sequence[int], max_pages: int) -> list[CudaAttention]:
        pages = torch.zeros(max(sizes) * max_pages, dtype=torch.int32, device=self.device)
        kind = attention_kind(shape, max(sizes), max(sizes), self._num_sms)
        return [kind(shape, self._resources, True, fixed_indices(size, pages)) for size in sizes]

    def recurrent(self, max_tokens: int) -> TritonRecurrent:
        return TritonRecurrent(max_tokens, self.device)

    def top_k(self, scores: Tensor, top_ks: list[int]) -> Tensor:
        on_device = upload(torch.tensor(top_ks, dtype=torch.int32), scores.device)
        kept: Tensor = flashinfer.top_k_mask_logits(scores, on_device)
        return kept

    def top_p(self, scores: Tensor, top_ps: list[float]) -> Tensor:
        # By default its sums depend on the order in which threads run, and a seeded answer could change between runs.
        on_device = upload(torch.tensor(top_ps, dtype=torch.float32), scores.device)
        kept = flashinfer.top_p_renorm_probs(scores.softmax(dim=1), on_device, is_deterministic=True)
        return scores.masked_fill(kept == 0, -torch.inf)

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

    def _check_filters(self) -> None:
        """This also compiles them, which would otherwise stop every stream for minutes at the first filtered sample."""
        generator = torch.Generator().manual_seed(0)
        scores = torch.stack([torch.randperm(_CHECKED_VOCABULARY, generator=generator) for _ in range(2)]) / -100
        for name, settings in ("top_k", [1, 50]), ("top_p", [0.5, 0.9]):
            actual = getattr(self, name)(scores.to(self.device), settings)
            if not actual.cpu().equal(getattr(SortingFilters(), name)(scores, settings)):
                raise KernelMismatchError(f"{name} keeps other tokens than plain torch does")
