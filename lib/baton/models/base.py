"""What the engine needs of a causal language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from baton.kernels.interface import AttentionShape, Kernels
from baton.layers.attention import Attention, ForwardBatch
from baton.layers.linear import FusedLinear
from baton.layers.module import Module
from baton.layers.parallel import TensorParallelGroup
from baton.layers.recurrent import RecurrentLayer, state_spec
from baton.layers.weights import CheckpointWeights, WeightLoader
from baton.models.vision_tower import VisionTower
from baton.protocol.kv_cache_spec import FP8_KV, UNSCALED, DType, KVCacheSpec, KVScales
from baton.store.weights.checkpoint import Checkpoint
from baton.utils.errors import BatonError

if TYPE_CHECKING:
    from baton.models.mtp import MTPHead


class CausalLM(Module, ABC):
    """One rank's part of a model. Its attention and recurrent layers, each numbered from 0, declare its cache."""

    tp: TensorParallelGroup
    vocab_size: int
    context_tokens: int  # the model's own limit
    context_advice = ""  # how to raise that limit, if a setting can
    end_tokens: list[int]
    embed_tokens: Callable[[Tensor], Tensor]  # from token ids to a new input for `__call__`
    lm_head: Callable[[Tensor], Tensor]  # from hidden states to logits
    vision_tower: VisionTower | None = None  # only on the first rank
    implementation = "native"  # Only workers with the same one exchange or share KV.
    supports_graphs = False  # whether a decode step can be captured as a CUDA or CPU graph

    @abstractmethod
    def __call__(self, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        """Write every row's KV, and return the hidden states of `batch.output_rows`. It may overwrite `embeddings`."""

    @abstractmethod
    def find_weights(self, checkpoint: Checkpoint) -> CheckpointWeights:
        """Check the checkpoint against the model, without reading a weight."""

    @abstractmethod
    def weight_bytes(self, weights: CheckpointWeights, dtype: torch.dtype, context_tokens: int) -> int:
        """What this rank's weights take in memory. Before they are loaded, it is an estimate."""

    @abstractmethod
    def peak_activations_per_token(self) -> int:
        """How many activations a step holds at once for each of its tokens."""

    def has_head(self, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint has an LM head. Without one, the model serves only embeddings."""
        return True

    def mtp_head(self, checkpoint: Checkpoint) -> "MTPHead | None":
        """The head for multi-token prediction, not yet loaded, if the config names one or the checkpoint shows one.

        Its `find_weights` raises if its tensors are missing. It refers to this model, which keeps no reference to it.
        """
        return None

    def kv_scales(self, checkpoint: Checkpoint) -> tuple[KVScales, ...]:
        """Each layer's k_scale and v_scale, for KV in FP8."""
        return (UNSCALED,) * len(self.attention_layers())

    def lora_layers(self) -> list[FusedLinear]:
        """The linear layers that a LoRA adapter can target."""
        return []

    def load_weights(
        self, checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype, context_tokens: int
    ) -> "CausalLM":
        """Loads the weights, builds RoPE tables for `context_tokens` positions, and returns itself."""
        self.kernels = kernels
        self.readers = WeightLoader(self.find_weights(checkpoint), kernels, dtype, context_tokens).load(self)
        return self

    def attention_layers(self) -> list[Attention]:
        return sorted((each for each in self.modules() if isinstance(each, Attention)), key=lambda each: each.layer)

    def recurrent_layers(self) -> list[RecurrentLayer]:
        return [each for each in self.modules() if isinstance(each, RecurrentLayer)]

    def kv_cache_spec(self, page_size: int, dtype: DType, fp8_scales: tuple[KVScales, ...] = ()) -> KVCacheSpec:
        """The cache of all ranks together. With `fp8_scales` it is stored in FP8."""
        layers, state = self.attention_layers(), state_spec(self.recurrent_layers())
        if not layers or (state and any(each.params.window for each in layers)):
            raise BatonError("A model with recurrent layers must also have attention layers, all without a window")
        first, *others = layers
        for other in others:
            if any(getattr(first, it) != getattr(other, it) for it in ("heads", "kv_heads", "head_size", "planes")):
                raise BatonError(f"Layers 0 and {other.layer} differ in their attention heads, which is not supported")
        windows = tuple(each.params.window for each in layers)
        return KVCacheSpec(
            layers=len(layers),
            kv_heads=first.kv_heads,
            head_size=first.head_size,
            planes=first.planes,
            windows=windows if any(windows) else (),
            page_size=page_size,
            dtype=FP8_KV if fp8_scales else dtype,
            model_dtype=dtype if fp8_scales else None,
            scales=fp8_scales,
            world_size=self.tp.size,
            implementation=self.implementation,
            state=state,
        )

    def attention_shape(self, spec: KVCacheSpec) -> AttentionShape:
        """What one rank's back end must compute, over all layers."""
        layers, fp8 = self.attention_layers(), spec.dtype == FP8_KV
        sizes = layers[0].heads // spec.world_size, spec.of_rank(0).kv_heads, spec.head_size, spec.page_size
        return AttentionShape(*sizes, frozenset(each.params for each in layers), fp8, spec.planes)

    def group_shapes(self, spec: KVCacheSpec) -> list[AttentionShape]:
        """The `attention_shape` of each cache group."""
        layers, shape = self.attention_layers(), self.attention_shape(spec)
        return [replace(shape, params=frozenset(layers[n].params for n in group.layers)) for group in spec.groups]

    def describe(self) -> dict[str, object]:
        """Every setting of every layer. Two configs with equal descriptions compute the same with the same weights."""
        facts: dict[str, object] = {"the number of layers": len(self.attention_layers())}
        for module in self.modules():
            facts |= {f"the shape of {each.name}": each.shape for each in module.matrices()}
            for name, value in vars(module).items():
                if name[0] != "_" and name not in ("tp", "end_tokens", "layers") and not isinstance(value, Module):
                    facts[f"{name} in {module.prefix or type(module).__name__}"] = value
        return facts


def architecture_name(config: dict[str, Any]) -> str:
    """The subject of an error that says why a model is not supported."""
    classes = ", ".join(map(str, config.get("architectures") or []))
    return f"The architecture {classes or config.get('model_type')} (model_type {config.get('model_type')!r})"
