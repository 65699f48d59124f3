"""What every native decoder shares: a stack of layers on one residual stream, and its usual tensor names."""

import math
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from baton.layers.attention import Attention, ForwardBatch
from baton.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from baton.layers.linear import FusedLinear
from baton.layers.module import Module
from baton.layers.moe import MoE
from baton.layers.norm import RMSNorm
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.layers.weights import CheckpointWeights
from baton.models.base import CausalLM
from baton.models.config import ModelConfig
from baton.protocol.kv_cache_spec import KVScales
from baton.quantization.stacked_experts import unstack_experts
from baton.quantization.stored_tensors import FLOAT_DTYPES, read_tensor
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.utils.errors import BatonError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
StoredTensors = dict[str, StoredTensor]

# Where a multimodal model keeps its decoder, in the layouts of transformers 4 and 5.
_INNER_DECODER = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_BASE_CLASS_NAME = re.compile(r"(embed_tokens|layers|norm)\.")  # as a class such as LlamaModel saves them
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")
# These may go unread: buffers, the scales of activations and of KV, and what a quantizer left beside a weight.
_IGNORED_TENSORS = re.compile(
    r"\.rotary_emb\.|(\.|_proj_)(weight_shape|"
    r"(weight|input|input_global|output|activation|q|k|v|kv|prob|prob_output)_(scale(_inv|_ub)?|zero_point))$"
)
# As compressed-tensors, vLLM, ModelOpt, and AutoFP8 or Quark save them. The last two are for keys and values alike.
_KV_SCALE_NAMES = "{0}_scale attn.{0}_scale {0}_proj.{0}_scale {0}_proj.output_scale kv_scale attn.kv_scale"


class DecoderLayer(Module):
    """A pre-norm layer. A subclass declares these four modules, and overrides any block that differs.

    Each block takes the residual and `update`, the previous block's output. Its first norm adds the two.
    """

    input_layernorm: RMSNorm
    self_attn: Callable[[Tensor, ForwardBatch], Tensor]
    post_attention_layernorm: RMSNorm
    mlp: Callable[[Tensor], Tensor]

    def attention_block(self, residual: Tensor, update: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self.self_attn(self.input_layernorm(residual, update), batch)

    def mlp_block(self, residual: Tensor, update: Tensor) -> Tensor:
        return self.mlp(self.post_attention_layernorm(residual, update))


class DecoderModel(CausalLM):
    """A subclass is made from its config and a TensorParallelGroup, and passes its layers here."""

    embed_tokens: VocabParallelEmbedding
    lm_head: ParallelLMHead
    supports_graphs = True

    def __init__(
        self,
        config: ModelConfig,
        tp: TensorParallelGroup,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        embedding_scale: float = 1.0,
        logit_soft_cap: float | None = None,
        logit_scale: float = 1.0,
    ) -> None:
        self.prefix, self.tp, self.vocab_size, self.may_tie = "model", tp, config.vocab_size, config.tie_word_embeddings
        # The largest weights load first, while most memory is free for their temporary copies.
        sizes = config.vocab_size, config.hidden_size
        self.embed_tokens = VocabParallelEmbedding("model.embed_tokens", *sizes, tp, embedding_scale)
        self.lm_head = ParallelLMHead("lm_head", self.embed_tokens, tp, logit_soft_cap, logit_scale)
        self.layers, self.norm = list(layers), norm
        self.end_tokens = [ends] if isinstance(ends := config.eos_token_id, int) else ends or []
        stated = config.max_position_embeddings
        self.context_tokens = max((it.rope.context_tokens(stated) for it in _rotary_embeddings(self)), default=stated)
        if self.context_tokens < stated:  # Only longrope's short factors lower the limit.
            self.context_advice = f"Set use_long_rope to true in configOverrides to raise it to {stated}."

    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        residual, update = embeddings, None
        for layer in self.layers:
            update = layer.attention_block(residual, update, batch)
            # From its attention on, the last layer computes only the rows whose outputs are needed.
            if layer is self.layers[-1] and batch.output_rows is not None:
                residual = residual.index_select(0, batch.output_rows)
                if not len(residual):
                    return residual
            update = layer.mlp_block(residual, update)
        return self.norm(residual, update)

    def rename_tensors(self, stored: StoredTensors) -> StoredTensors:
        """A subclass overrides this where its checkpoints have other names than its layers declare.

        `stored` has no multimodal prefixes. Tensors outside the declared layers need no care: they are never read.
        """
        return stored

    def find_weights(self, checkpoint: Checkpoint) -> CheckpointWeights:
        stored = match_experts(self, self.stored_tensors(checkpoint))
        # A model with no head only embeds, so any matrix will do: what it samples is thrown away.
        if (self.may_tie or not self.has_head(checkpoint)) and (either := stored.get(EMBEDDING) or stored.get(HEAD)):
            stored = {EMBEDDING: either, HEAD: either} | stored
        tower = self.vision_tower.rename(checkpoint.tensors) if self.vision_tower else {}
        weights = CheckpointWeights(checkpoint, tower | stored, self, self.tp.size)
        for name in sorted(stored.keys() - weights.tensors.keys()):
            in_a_layer = (layer := _LAYER.match(name)) and int(layer[1]) < len(self.layers)
            if name == "lm_head.bias" or (in_a_layer and not _IGNORED_TENSORS.search(name)):
                raise BatonError(
                    f"{checkpoint.folder} has the tensor {stored[name].name}, which config.json does not call for. "
                    "Its answers would be wrong without it. Correct config.json, or remove the tensor."
                )
        return weights

    def has_head(self, checkpoint: Checkpoint) -> bool:
        """False only for a headless embedding checkpoint: a class such as MistralModel, or one with modules.json."""
        bare = any(str(name).endswith("Model") for name in checkpoint.config.get("architectures") or [])
        return (
            self.may_tie or not (bare or "modules.json" in checkpoint.files) or HEAD in self.stored_tensors(checkpoint)
        )

    def kv_scales(self, checkpoint: Checkpoint) -> tuple[KVScales, ...]:
        """Each attention layer's k_scale and v_scale from the checkpoint, or 1."""
        stored = self.stored_tensors(checkpoint)

        def scale(layer: int, kind: str) -> float:
            endings = _KV_SCALE_NAMES.format(kind).split()
            names = (f"model.layers.{layer}.{block}.{ending}" for block in ("self_attn", "mixer") for ending in endings)
            if not (found := next(filter(None, map(stored.get, names)), None)):
                return 1.0
            readable = found.dtype in FLOAT_DTYPES and all(found.shape)
            if not readable or not 0 < (largest := float(read_tensor(found).max())) < math.inf:
                raise BatonError(f"{found.path}: {found.name} must be a positive number")
            return largest

        attending = [any(isinstance(each, Attention) for each in layer.modules()) for layer in self.layers]
        return tuple((scale(layer, "k"), scale(layer, "v")) for layer, attends in enumerate(attending) if attends)

    def lora_layers(self) -> list[FusedLinear]:
        return [each for layer in self.layers for each in layer.modules() if isinstance(each, FusedLinear)]

    def weight_bytes(self, weights: CheckpointWeights, dtype: torch.dtype, context_tokens: int) -> int:
        loaded = hasattr(self.lm_head, "kernel")
        tied = self.lm_head.kernel is self.embed_tokens.kernel if loaded else self.may_tie
        rotary_tables = rotary_bytes(self, context_tokens)
        return weights.memory_bytes(dtype, without=self.lm_head.prefix if tied else "") + rotary_tables

    def peak_activations_per_token(self) -> int:
        return max(sum(each.activations_per_token() for each in layer.modules()) for layer in self.layers)

    def stored_tensors(self, checkpoint: Checkpoint) -> StoredTensors:
        """The checkpoint's tensors, under the names that the layers declare."""
        stored = {_INNER_DECODER.sub("", name): tensor for name, tensor in checkpoint.tensors.items()}
        bare = {name: stored.pop(name) for name in list(stored) if _BASE_CLASS_NAME.match(name)}
        return self.rename_tensors({f"model.{name}": tensor for name, tensor in bare.items()} | stored)


def match_experts(model: Module, stored: StoredTensors) -> StoredTensors:
    """Gives each expert its own names, and each MoE layer the layout that its experts were saved in."""
    if moe_layers := [each for each in model.modules() if isinstance(each, MoE)]:
        stored = unstack_experts(stored)
        matrices = {name.rpartition(".")[0] for name in stored if ".experts.0." in name}
        for moe_layer in moe_layers:
            moe_layer.adopt_layout(matrices)
    return stored


def rotary_bytes(model: Module, context_tokens: int) -> int:
    return sum(4 * context_tokens * each.size for each in _rotary_embeddings(model))


def _rotary_embeddings(model: Module) -> list[RotaryEmbedding]:
    return [each for each in model.modules() if isinstance(each, RotaryEmbedding)]


def renamed(stored: StoredTensors, pattern: str, replacement: str) -> StoredTensors:
    """Applies `re.sub` to each name."""
    expression = re.compile(pattern)
    return {expression.sub(replacement, name): tensor for name, tensor in stored.items()}
