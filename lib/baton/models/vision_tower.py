"""A vision transformer, CLIP's or SigLIP's, and the layers that turn its patches into the decoder's embeddings."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from baton.config.hf_config import VisionConfig
from baton.layers.encoder_block import BlockNames, EncoderBlock, activation_named, attend
from baton.layers.linear import FusedLinear, Linear
from baton.layers.module import Module, Parameter
from baton.layers.norm import LayerNorm
from baton.protocol.job import PlaceholderRange
from baton.quantization.base import WeightShard
from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

_PREFIX = re.compile(r"^(model\.)?(vision_tower\.)?(vision_model\.)?")
_BLOCK = BlockNames(
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.out_proj",
    "layer_norm1",
    "mlp.fc1",
    "mlp.fc2",
    "layer_norm2",
)


class LlavaProjector(Module):
    def __init__(self, config: VisionConfig, inputs: int, outputs: int) -> None:
        self._tokens, self._activation = config.tile_tokens, activation_named(config.projector_hidden_act)
        self.linear_1 = Linear("multi_modal_projector.linear_1", inputs, outputs, config.multimodal_projector_bias)
        self.linear_2 = Linear("multi_modal_projector.linear_2", outputs, outputs, config.multimodal_projector_bias)

    def __call__(self, features: Tensor) -> Tensor:
        return self.linear_2(self._activation(self.linear_1(features[-self._tokens :])))


class PixelShuffleProjector(Module):
    """SmolVLM's: each square of neighbouring patches becomes one token."""

    def __init__(self, config: VisionConfig, inputs: int, outputs: int) -> None:
        self._factor, self._side = config.scale_factor, config.vision_config.side // config.scale_factor
        self.norm = LayerNorm("post_layernorm", inputs, config.vision_config.layer_norm_eps)
        self.proj = Linear("connector.modality_projection.proj", inputs * self._factor**2, outputs)

    def __call__(self, features: Tensor) -> Tensor:
        side = self._side
        return self.proj(self.norm(features).view(side, self._factor, side, -1).transpose(1, 2).reshape(side**2, -1))


class VisionTower(Module):
    def __init__(self, config: VisionConfig, outputs: int) -> None:
        tower, self._feature_layers = config.vision_config, _feature_layers(config)
        hidden, eps, clip = tower.hidden_size, tower.layer_norm_eps, tower.has_class_token
        self.prefix, self.config = "the vision tower", config
        patch = WeightShard("embeddings.patch_embedding", (hidden, 3, tower.patch_size, tower.patch_size))
        self.patches = FusedLinear([patch], bias=not clip)
        self.positions = Parameter("embeddings.position_embedding.weight", tower.side**2 + clip, hidden)
        self.class_token = Parameter("embeddings.class_embedding", hidden) if clip else None
        self.first_norm = LayerNorm("pre_layrnorm", hidden, eps) if clip else None  # as CLIP spells it
        self.layers = [
            EncoderBlock(f"encoder.layers.{index}", _BLOCK, hidden, tower.intermediate_size, tower.hidden_act, eps)
            for index in range(max(self._feature_layers))
        ]
        projector = LlavaProjector if config.is_llava else PixelShuffleProjector
        self.projector = projector(config, hidden * len(self._feature_layers), outputs)
        self.newline = Parameter("image_newline", outputs) if config.model_type == "llava_next" else None

    @staticmethod
    def rename(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """A checkpoint's tensors, under the names that the tower uses."""
        return {_PREFIX.sub("", name): tensor for name, tensor in tensors.items()}

    def __call__(self, tiles: Tensor, image: PlaceholderRange) -> Tensor:
        """[tiles, 3, height, width] to an image's embeddings. One tile at a time, which bounds the memory."""
        first, *others = (self.projector(self._features(tile)) for tile in tiles.to(self.positions.data.dtype))
        if self.newline is None:
            return first
        (rows, columns), (top, left), side = image.grid, image.margins, self.config.vision_config.side
        picture = torch.stack(others).view(rows, columns, side, side, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        picture = picture[top : rows * side - top, left : columns * side - left]
        lines = torch.cat([picture, self.newline.data.expand(len(picture), 1, -1)], dim=1)
        return torch.cat([first, lines.flatten(0, 1)])

    def _features(self, tile: Tensor) -> Tensor:
        tower, wanted = self.config.vision_config, self._feature_layers
        squares = tile.unfold(1, tower.patch_size, tower.patch_size).unfold(2, tower.patch_size, tower.patch_size)
        x = self.patches(squares.permute(1, 2, 0, 3, 4).reshape(tower.side**2, -1))
        if self.class_token and self.first_norm:
            x = self.first_norm(torch.cat([self.class_token.data[None], x]) + self.positions.data)
        else:
            x = x + self.positions.data
        kept = {0: x}
        for depth, block in enumerate(self.layers, 1):
            x = block.pre_norm(x, lambda qkv: attend(qkv[None], tower.num_attention_heads))
            if depth in wanted:
                kept[depth] = x
        return torch.cat([kept[depth] for depth in wanted], dim=1)


def _feature_layers(vision: VisionConfig) -> list[int]:
    """The depths whose hidden states are projected."""
    depth, stated = vision.vision_config.num_hidden_layers, vision.vision_feature_layer if vision.is_llava else -1
    layers = [stated] if isinstance(stated, int) else stated
    if not layers or not all(-depth - 1 <= each <= depth for each in layers):
        raise BatonError(f"config.json: vision_feature_layer is {stated}, and the tower has {depth} layers")
    return [each % (depth + 1) for each in layers]
