"""A head for multi-token prediction (MTP), as DeepSeek V3 introduced it: one more decoder layer, which drafts tokens.

From the model's hidden state h at position p, and the token at p + 1, it computes

    h' = norm(layer(eh_proj([enorm(the token's embedding), hnorm(h)])))

The model's own LM head turns h' into the logits of the token at p + 2. For a further draft token, h' stands in for the
next h. The checkpoints put the embedding first, unlike the paper, and take h after the model's final norm. Their copies
of the embedding and the LM head are not read. Of several heads, only the first is used.
"""

import copy

import torch
from torch import Tensor

from baton.layers.attention import ForwardBatch
from baton.layers.linear import Linear
from baton.layers.norm import RMSNorm
from baton.layers.weights import CheckpointWeights
from baton.models.base import CausalLM
from baton.models.decoder import DecoderLayer, DecoderModel, match_experts, rotary_bytes
from baton.store.weights.checkpoint import Checkpoint


def expects_mtp_head(model: DecoderModel, checkpoint: Checkpoint, stated: int | None, prefix: str) -> bool:
    """`stated` is the number of heads in config.json. Without one, any tensor under `prefix` shows a head."""
    if stated is None:
        return any(name.startswith(f"{prefix}.") for name in model.stored_tensors(checkpoint))
    return stated > 0


class MTPHead(CausalLM):
    """A model of one layer, with a KV cache of its own. It takes `inputs` where another model takes embeddings."""

    supports_graphs = True

    def __init__(
        self,
        model: DecoderModel,
        prefix: str,
        *,
        enorm: RMSNorm,
        hnorm: RMSNorm,
        eh_proj: Linear,
        layer: DecoderLayer,
        norm: RMSNorm,
    ) -> None:
        """All its tensors are under `prefix`. `model` must be loaded before the head runs."""
        self.prefix, self.tp, self.hidden_size = prefix, model.tp, norm.size
        self.vocab_size, self.context_tokens, self.end_tokens = model.vocab_size, model.context_tokens, model.end_tokens
        # As methods and not modules, they are not loaded or counted again.
        self.embed_tokens, self.lm_head = model.embed_tokens.__call__, model.lm_head.__call__
        self._stored_tensors = model.stored_tensors
        self.enorm, self.hnorm, self.eh_proj, self.layer, self.norm = enorm, hnorm, eh_proj, layer, norm
        eh_proj.quantize_on_load = False  # The quantized releases leave it in 16 bits too.

    def inputs(self, tokens: Tensor, hidden_states: Tensor) -> Tensor:
        """Each row's hidden state is the one that predicted its token."""
        return torch.cat([self.enorm(self.embed_tokens(tokens)), self.hnorm(hidden_states)], dim=1)

    def reading_from(self, hidden_states: Tensor) -> "MTPHead":
        """A copy whose `embed_tokens` gives `inputs`, with the first rows of this buffer. It runs like any model."""
        head = copy.copy(self)
        head.embed_tokens = lambda tokens: self.inputs(tokens, hidden_states[: len(tokens)])
        return head

    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        residual = self.eh_proj(embeddings)
        update = self.layer.attention_block(residual, None, batch)
        if batch.output_rows is not None:
            residual = residual.index_select(0, batch.output_rows)
            if not len(residual):
                return residual
        return self.norm(residual, self.layer.mlp_block(residual, update))

    def find_weights(self, checkpoint: Checkpoint) -> CheckpointWeights:
        stored = self._stored_tensors(checkpoint)
        own = {name: tensor for name, tensor in stored.items() if name.startswith(f"{self.prefix}.")}
        return CheckpointWeights(checkpoint, match_experts(self, own), self, self.tp.size)

    def weight_bytes(self, weights: CheckpointWeights, dtype: torch.dtype, context_tokens: int) -> int:
        return weights.memory_bytes(dtype) + rotary_bytes(self, context_tokens)

    def peak_activations_per_token(self) -> int:
        return 4 * self.hidden_size + sum(each.activations_per_token() for each in self.modules())
