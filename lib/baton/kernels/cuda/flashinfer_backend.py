"""The GPU back end: FlashInfer for the attention of long prompts, torch's matrix products, and Triton for the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton.kernels.cuda.attention import CudaAttention
from baton.kernels.cuda.flashinfer_prefill import prefill_class, workspace_bytes
from baton.kernels.cuda.linear import CudaLinearKernels
from baton.kernels.cuda.triton_kernels.attention_latent import complete_latent_qkv
from baton.kernels.cuda.triton_kernels.lora import TritonLoRA
from baton.kernels.cuda.triton_kernels.norm import add_norm
from baton.kernels.cuda.triton_kernels.recurrent import TritonRecurrent
from baton.kernels.cuda.triton_kernels.sampler import fused_sample
from baton.kernels.interface import AttentionShape, LoRAKernel, RMSNormParams
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.sampling import SamplerKernel
from baton.utils.errors import BatonError


class FlashInferKernels(CudaLinearKernels):
    name = "flashinfer"
    complete_latent_qkv = staticmethod(complete_latent_qkv)

    def __init__(self, device: torch.device, dtype: torch.dtype, shape: AttentionShape) -> None:
        if dtype not in (torch.bfloat16, torch.float16):
            raise BatonError(f"FlashInfer computes in bfloat16 or float16, not {str(dtype).removeprefix('torch.')}")
        super().__init__(device, dtype)
        self._workspace = torch.zeros(workspace_bytes(shape, self._num_sms), dtype=torch.uint8, device=device)
        self._attention: dict[tuple[AttentionShape, int], CudaAttention] = {}

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        return add_norm(residual, update, norm)

    def attention(self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0) -> CudaAttention:
        if not (attention := self._attention.get((shape, group))):
            prefill = kind(shape, self.activation_dtype, self._workspace) if (kind := prefill_class(shape)) else None
            attention = self._attention[shape, group] = CudaAttention(shape, self.device, self._num_sms, prefill)
        attention.plan(metadata)
        return attention

    def fixed_attention(self, shape: AttentionShape, sizes: Sequence[int], max_pages: int) -> list[CudaAttention]:
        return CudaAttention.for_graphs(shape, self.device, self._num_sms, sizes, max_pages)

    def lora(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> LoRAKernel:
        fused = TritonLoRA(inputs, outputs, slots, rank, self.device, self.activation_dtype)
        if self._checks.passes(
            f"LoRA layers of rank {rank} from {inputs} inputs to {list(outputs)}", fused.self_test()
        ):
            return fused
        return super().lora(inputs, outputs, slots, rank)

    def recurrent(self, max_tokens: int) -> TritonRecurrent:
        return TritonRecurrent(max_tokens, self.device)

    def sampler(self) -> SamplerKernel:
        return fused_sample
