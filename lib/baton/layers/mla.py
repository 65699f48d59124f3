"""Multi-head latent attention (MLA), in the absorbed form.

A token's cache entry is a latent c and one rotated key r, which all heads share. Head h has the key [W_k c, r] and the
value W_v c. Since q . (W_k c) = (W_k' q) . c, W_k moves to the query, and W_v to the result. What remains is attention
with one KV head, whose keys are also its values. Every rank holds the whole cache, and computes its own query heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.kernels.interface import SupportsFusedMLA
from baton.kernels.torch_backend import rms_norm
from baton.layers.attention import Attention, ForwardBatch
from baton.layers.module import Module
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.layers.weights import WeightLoader
from baton.quantization.base import WeightShard


class MLASizes(NamedTuple):
    heads: int
    latent: int
    nope: int  # the part of a query or key head that is not rotated
    rope: int  # the part that is
    value: int


class MLAAttention(Module):
    dequantizes = True

    def __init__(
        self, prefix: str, layer: int, sizes: MLASizes, scale: float, latent_norm: RMSNorm, tp: TensorParallelGroup
    ) -> None:
        """`prefix` names the matrix that holds W_k above W_v for each head."""
        self.prefix, self.sizes, self._heads, self.latent_norm = prefix, sizes, sizes.heads // tp.size, latent_norm
        rows = tp.shard(sizes.heads, "num_attention_heads", sizes.nope + sizes.value)
        self._matrix = WeightShard(prefix, (sizes.heads * (sizes.nope + sizes.value), sizes.latent), rows)
        size = sizes.latent + sizes.rope
        self.attn = Attention(layer, sizes.heads, 1, size, tp, scale=scale, planes=1, value_size=sizes.latent)

    def matrices(self) -> list[WeightShard]:
        return [self._matrix]

    def activations_per_token(self) -> int:
        return 4 * self._heads * self.attn.head_size

    def load(self, weights: WeightLoader) -> None:
        self._kernels = kernels = weights.kernels
        self._fused = kernels if isinstance(kernels, SupportsFusedMLA) else None
        both = weights.weight(self._matrix).dequantize(weights.dtype).unflatten(0, (self._heads, -1))
        both = both.to(kernels.device, kernels.activation_dtype, copy=True)
        self._w_k, self._w_v = both.split([self.sizes.nope, self.sizes.value], dim=1)

    def __call__(self, q: Tensor, kv: Tensor, batch: ForwardBatch, rotary: RotaryEmbedding) -> Tensor:
        """`q` is [T, heads * (nope + rope)] for this rank's heads. `kv` is [T, latent + rope], before its norm."""

        def absorb(q: Tensor, kv: Tensor, positions: Tensor) -> Tensor:
            if rotary.rope.llama_4_scaling_beta:
                q = q * rotary.rope.query_scales(positions).to(q.dtype)
            q_nope, q_rope = q.unflatten(1, (self._heads, -1)).split([sizes.nope, sizes.rope], dim=2)
            if self._fused:
                qkv = q.new_empty(len(q), self._heads + 1, size)
                torch.bmm(q_nope.transpose(0, 1), self._w_k, out=qkv[:, :-1, : sizes.latent].transpose(0, 1))
                norm = self.latent_norm.params
                self._fused.complete_latent_qkv(qkv, q_rope, kv, norm, rotary.table, positions, rotary.interleaved)
                return qkv.flatten(1)
            latent, k_rope = kv[:, None].split([sizes.latent, sizes.rope], dim=2)
            queries = torch.einsum("thn,hnc->thc", q_nope, self._w_k)
            unrotated = torch.cat([queries, rms_norm(latent, self.latent_norm.params)], dim=1)
            return torch.cat([unrotated, rotary(torch.cat([q_rope, k_rope], dim=1), positions)], dim=2).flatten(1)

        def expand(attended: Tensor) -> Tensor:
            latents: Tensor = attended.unflatten(1, (self._heads, -1))[:, :, : sizes.latent]
            values = latents.new_empty(len(latents), self._heads, sizes.value)
            torch.bmm(latents.transpose(0, 1), self._w_v.mT, out=values.transpose(0, 1))
            return values.flatten(1)

        sizes, size, unfused = self.sizes, self.attn.head_size, self._kernels.unfused
        attended = self.attn(unfused(absorb, (self._heads + 1) * size, q, kv, batch.positions), batch)
        return unfused(expand, self._heads * sizes.value, attended)
