"""The GPU back end: FlashInfer's kernels where it has them, torch's matrix products, and Triton for the rest."""

from collections.abc import Sequence

import flashinfer
import torch
from torch import Tensor

from baton.kernels.cuda.attention import (
    AttentionResources,
    CudaAttention,
    attention_kind,
    fixed_indices,
    rms_norm,
    workspace_bytes,
)
from baton.kernels.cuda.linear import CudaLinearKernels
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.device import upload
from baton.kernels.interface import AttentionShape, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.sampling import SortingFilters
from baton.kernels.self_test import KernelMismatchError
from baton.utils.errors import BatonError

_CHECKED_VOCABULARY = 4096  # under 2,048, top-p takes another kernel than real models do


class FlashInferKernels(CudaLinearKernels):
    name = "flashinfer"

    def __init__(self, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BatonError(f"FlashInfer computes in bfloat16 or float16, not {str(dtype).removeprefix('torch.')}")
        super().__init__(device, dtype)
        num_sms = self._num_sms
        workspace = torch.zeros(workspace_bytes(shape, num_sms), dtype=torch.uint8, device=device)
        self._resources = AttentionResources(dtype, workspace, num_sms)
        self._attention: dict[tuple[type[CudaAttention], AttentionShape, int, bool], CudaAttention] = {}
        self._check_filters()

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

    def _check_filters(self) -> None:
        """This also compiles them, which would otherwise stop every stream for minutes at the first filtered sample."""
        generator = torch.Generator().manual_seed(0)
        scores = torch.stack([torch.randperm(_CHECKED_VOCABULARY, generator=generator) for _ in range(2)]) / -100
        for name, settings in ("top_k", [1, 50]), ("top_p", [0.5, 0.9]):
            actual = getattr(self, name)(scores.to(self.device), settings)
            if not actual.cpu().equal(getattr(SortingFilters(), name)(scores, settings)):
                raise KernelMismatchError(f"{name} keeps other tokens than plain torch does")
