"""A vision transformer, CLIP's or SigLIP's, and the layers that turn its patches into the decoder's embeddings."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.config.hf_config import VisionConfig, parse_vision
from baton.kernels.interface import Kernels, Linear
from baton.layers.encoder_block import Block, BlockNames, Function, activation_named, attend, layer_norm, with_biases
from baton.layers.sharding import WHOLE
from baton.layers.tensors import Shapes, match_tensors
from baton.layers.weights import Readers, Weights
from baton.models.config import ModelConfig
from baton.protocol.job import PlaceholderRange
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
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
_PATCHES, _POSITIONS, _CLASS = (f"embeddings.{name}_embedding" for name in ("patch", "position", "class"))
_FIRST_NORM, _LAST_NORM = "pre_layrnorm", "post_layernorm"  # as CLIP spells it
_CONNECTOR = "connector.modality_projection.proj"
_PROJECTOR = "multi_modal_projector.linear_1", "multi_modal_projector.linear_2"
_NEWLINE = "image_newline"


@dataclass(frozen=True)
class VisionTower:
    config: VisionConfig
    patches: Linear
    positions: Tensor
    class_token: tuple[Tensor, Function] | None  # with the norm that follows
    blocks: list[Block]
    project: Function  # from [side * side or so, features] to a tile's tokens
    newline: Tensor | None

    def __call__(self, tiles: Tensor, view: PlaceholderRange) -> Tensor:
        """[tiles, 3, height, width] to the view's embeddings. One tile at a time, which bounds the memory."""
        first, *others = (self.project(self._features(tile)) for tile in tiles.to(self.positions.dtype))
        if self.newline is None:
            return first
        (rows, columns), (top, left), side = view.grid, view.margins, self.config.vision_config.side
        picture = torch.stack(others).view(rows, columns, side, side, -1).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        picture = picture[top : rows * side - top, left : columns * side - left]
        return torch.cat([first, torch.cat([picture, self.newline.expand(len(picture), 1, -1)], dim=1).flatten(0, 1)])

    def _features(self, tile: Tensor) -> Tensor:
        tower, wanted = self.config.vision_config, _feature_layers(self.config)
        squares = tile.unfold(1, tower.patch_size, tower.patch_size).unfold(2, tower.patch_size, tower.patch_size)
        x = self.patches(squares.permute(1, 2, 0, 3, 4).reshape(tower.side**2, -1))
        if self.class_token:
            x = self.class_token[1](torch.cat([self.class_token[0][None], x]) + self.positions)
        else:
            x = x + self.positions
        kept = {0: x}
        for depth, block in enumerate(self.blocks, 1):
            x = block.norms_before(x, lambda qkv: attend(qkv[None], tower.num_attention_heads))
            if depth in wanted:
                kept[depth] = x
        return torch.cat([kept[depth] for depth in wanted], dim=1)


def find_tower(checkpoint: Checkpoint, decoder: ModelConfig) -> dict[str, StoredTensor]:
    """Nothing, for a model that has none."""
    if not (vision := parse_vision(checkpoint.config)):
        return {}
    activation_named(vision.vision_config.hidden_act)
    activation_named(vision.projector_hidden_act)
    stored = {_PREFIX.sub("", name): tensor for name, tensor in checkpoint.tensors.items()}
    return match_tensors(checkpoint, stored, _shapes(vision, decoder.hidden_size), decoder.fp8)


def load_tower(
    checkpoint: Checkpoint, decoder: ModelConfig, kernels: Kernels, dtype: torch.dtype, readers: Readers
) -> VisionTower | None:
    if not (vision := parse_vision(checkpoint.config)):
        return None
    tower = vision.vision_config
    weights = Weights(find_tower(checkpoint, decoder), kernels, dtype, eps := tower.layer_norm_eps)
    weights.readers, activation = readers, activation_named(tower.hidden_act)
    return VisionTower(
        vision,
        weights.linear({_PATCHES: WHOLE}),
        weights.tensor(f"{_POSITIONS}.weight"),
        (weights.tensor(_CLASS), layer_norm(weights, _FIRST_NORM, eps)) if tower.has_class_token else None,
        [Block.load(weights, names, activation, eps) for names in _blocks(vision)],
        _projector(vision, weights) if vision.is_llava else _connector(vision, weights),
        weights.tensor(_NEWLINE) if weights.has(_NEWLINE) else None,
    )


def _projector(vision: VisionConfig, weights: Weights) -> Function:
    first, second = (weights.linear({name: WHOLE}) for name in _PROJECTOR)
    activation = activation_named(vision.projector_hidden_act)
    return lambda features: second(activation(first(features[-vision.tile_tokens :])))


def _connector(vision: VisionConfig, weights: Weights) -> Function:
    """Each square of neighbouring patches becomes one token."""
    norm = layer_norm(weights, _LAST_NORM, vision.vision_config.layer_norm_eps)
    linear, factor = weights.linear({_CONNECTOR: WHOLE}), vision.scale_factor
    side = vision.vision_config.side // factor
    return lambda x: linear(norm(x).view(side, factor, side, -1).transpose(1, 2).reshape(side * side, -1))


def _feature_layers(vision: VisionConfig) -> list[int]:
    """After how many blocks each is taken."""
    depth, stated = vision.vision_config.num_hidden_layers, vision.vision_feature_layer if vision.is_llava else -1
    layers = [stated] if isinstance(stated, int) else stated
    if not layers or not all(-depth - 1 <= each <= depth for each in layers):
        raise BatonError(f"config.json: vision_feature_layer is {stated}, and the tower has {depth} layers")
    return [each % (depth + 1) for each in layers]


def _blocks(vision: VisionConfig) -> list[BlockNames]:
    return [_BLOCK.under(f"encoder.layers.{index}") for index in range(max(_feature_layers(vision)))]


def _shapes(vision: VisionConfig, outputs: int) -> Shapes:
    tower = vision.vision_config
    hidden, patch = tower.hidden_size, (tower.hidden_size, 3, tower.patch_size, tower.patch_size)
    shapes: Shapes = {f"{_POSITIONS}.weight": (tower.side**2 + tower.has_class_token, hidden)}
    if tower.has_class_token:
        shapes |= {f"{_PATCHES}.weight": patch, _CLASS: (hidden,)} | with_biases({_FIRST_NORM: (hidden,)})
    else:
        shapes |= with_biases({_PATCHES: patch})
    for names in _blocks(vision):
        shapes |= names.shapes(hidden, tower.intermediate_size)
    if not vision.is_llava:
        connector = {f"{_CONNECTOR}.weight": (outputs, hidden * vision.scale_factor**2)}
        return shapes | connector | with_biases({_LAST_NORM: (hidden,)})
    inputs = hidden * len(_feature_layers(vision)), outputs
    projector = with_biases({name: (outputs, size) for name, size in zip(_PROJECTOR, inputs, strict=True)})
    shapes |= {name: it for name, it in projector.items() if vision.multimodal_projector_bias or len(it) == 2}
    return shapes | ({_NEWLINE: (outputs,)} if vision.model_type == "llava_next" else {})
