"""The tensors that a config calls for, matched against those that a checkpoint has."""

import math
import re

from baton.models.config import ModelConfig
from baton.protocol.kv_cache_spec import ELEMENT_BYTES, DType
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.utils.errors import BatonError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

STORED_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

FP8_STORED = "F8_E4M3"
_SCALE_ENDINGS = "_scale", "_scale_inv"  # both are what a value is multiplied by
_BLOCK = 128
# Where a vision model keeps its decoder, in the layouts of transformers 4 and 5.
_INNER_DECODER = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.")
_HEAD_BIAS = "lm_head.bias"
# Buffers, and a quantiser's metadata.
_IGNORED_TENSORS = re.compile(r"\.rotary_emb\.|_(scale(_inv|_ub)?|zero_point|shape)$")
# As compressed-tensors, vLLM, ModelOpt, and AutoFP8 or Quark save them. The last two are for keys and values alike.
_KV_SCALE_NAMES = (
    "{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
    "attn.kv_scale",
)

Shapes = dict[str, tuple[int, ...]]


def find_tensors(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, StoredTensor]:
    """Where each tensor lies, and under `scale_of` its scales. A tied matrix that was saved once has both names."""
    stored = _by_usual_names(checkpoint)
    # A model with no head only embeds. What it draws is thrown away.
    if (config.may_tie or not has_head(checkpoint, config)) and (either := stored.get(EMBEDDING) or stored.get(HEAD)):
        stored = {EMBEDDING: either, HEAD: either} | stored
    found = match_tensors(checkpoint, stored, tensor_shapes(config), config.fp8)
    _refuse_unused(checkpoint, {name: each for name, each in stored.items() if name not in found}, config.layers)
    return found


def find_kv_scale(checkpoint: Checkpoint, layers: int, kind: str) -> list[StoredTensor | None]:
    """For each layer, the scale of its keys ("k") or values ("v"), under any name that a quantiser gives it."""
    stored = _by_usual_names(checkpoint)

    def find(layer: int) -> StoredTensor | None:
        names = (f"model.layers.{layer}.self_attn.{name.format(kind)}" for name in _KV_SCALE_NAMES)
        return next(filter(None, map(stored.get, names)), None)

    return [find(layer) for layer in range(layers)]


def has_head(checkpoint: Checkpoint, config: ModelConfig) -> bool:
    """Or ought to have. Embedding models are saved as a class such as MistralModel, or with modules."""
    bare = any(str(name).endswith("Model") for name in checkpoint.config.get("architectures") or [])
    return config.may_tie or not (bare or "modules.json" in checkpoint.files) or HEAD in checkpoint.tensors


def _by_usual_names(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """A model that was saved without its head has no prefix."""
    stored = {_INNER_DECODER.sub("", name): tensor for name, tensor in checkpoint.tensors.items()}
    return {f"model.{name}": tensor for name, tensor in stored.items()} | stored


def _refuse_unused(checkpoint: Checkpoint, unused: dict[str, StoredTensor], layers: int) -> None:
    """A bias or a norm that the config does not call for was part of the model that was trained."""
    for name, tensor in unused.items():
        in_a_layer = (layer := _LAYER.match(name)) and int(layer[1]) < layers
        if name == _HEAD_BIAS or (in_a_layer and not _IGNORED_TENSORS.search(name)):
            raise BatonError(
                f"{checkpoint.folder} has the tensor {tensor.name}, which config.json does not call for. "
                "Its answers would be wrong without it. Correct config.json, or remove the tensor."
            )


def match_tensors(
    checkpoint: Checkpoint, stored: dict[str, StoredTensor], shapes: Shapes, fp8: bool = False
) -> dict[str, StoredTensor]:
    """`stored` has the checkpoint's tensors under the names that `shapes` uses."""
    if missing := [name for name in shapes if name not in stored]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise BatonError(f"{checkpoint.folder} lacks the tensor {missing[0]}{more}, which config.json calls for")
    found = {name: stored[name] for name in shapes}
    for name, shape in shapes.items():
        tensor = stored[name]
        scaled = fp8 and tensor.dtype == FP8_STORED and len(shape) == 2 and name != EMBEDDING
        if tensor.dtype not in STORED_DTYPES and not scaled:
            raise BatonError(
                f"{tensor.path}: {tensor.name} is stored as {tensor.dtype}. Baton reads {', '.join(STORED_DTYPES)}, "
                f"and {FP8_STORED} in linear layers where config.json has a quantization_config."
            )
        if tensor.shape != shape:
            raise BatonError(
                f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )
        if scaled:
            found[scale_of(name)] = _find_scales(stored, name)
    return found


def scale_of(name: str) -> str:
    return name + _SCALE_ENDINGS[0]


def has_blocks(scales: StoredTensor, outputs: int) -> bool:
    """Or else it has one scale, or one for each output."""
    return math.prod(scales.shape) > 1 and scales.shape not in ((outputs,), (outputs, 1))


def _find_scales(stored: dict[str, StoredTensor], name: str) -> StoredTensor:
    weight = stored[name]
    if not (scales := next(filter(None, (stored.get(name + ending) for ending in _SCALE_ENDINGS)), None)):
        raise BatonError(f"{weight.path}: {weight.name} is in FP8, and has no {' or '.join(_SCALE_ENDINGS)}")
    blocks = tuple(-(-size // _BLOCK) for size in weight.shape)
    if (
        scales.dtype not in STORED_DTYPES
        or not all(scales.shape)
        or (has_blocks(scales, weight.shape[0]) and scales.shape != blocks)
    ):
        raise BatonError(
            f"{scales.path}: {scales.name} is {scales.dtype} of shape {list(scales.shape)}. A weight of "
            f"{list(weight.shape)} needs floats: one, one for each row, or {list(blocks)} for its blocks."
        )
    return scales


def checkpoint_dtype(checkpoint: Checkpoint, embedding: StoredTensor) -> DType:
    stated = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if stated in (None, "auto"):
        return STORED_DTYPES[embedding.dtype]
    for dtype in ELEMENT_BYTES:
        if stated == dtype:
            return dtype
    raise BatonError(f"config.json: the dtype {stated!r} is not supported. Set dtype to {' or '.join(ELEMENT_BYTES)}.")


def count_parameters(config: ModelConfig, tied: bool) -> int:
    return sum(math.prod(shape) for name, shape in tensor_shapes(config).items() if not (tied and name == HEAD))


def weight_bytes(tensors: dict[str, StoredTensor], element_bytes: int, tied: bool) -> int:
    """In memory. FP8 has 4 bytes of scale for every 128 values."""
    held = (each for name, each in tensors.items() if name.endswith(("weight", "bias")) and not (tied and name == HEAD))
    return int(
        sum(math.prod(each.shape) * (1 + 4 / _BLOCK if each.dtype == FP8_STORED else element_bytes) for each in held)
    )


def tensor_shapes(config: ModelConfig) -> Shapes:
    table = (config.vocab_size, config.hidden_size)
    layers = {
        f"model.layers.{index}.{name}": shape
        for index in range(config.layers)
        for name, shape in _layer_shapes(config, index).items()
    }
    return {EMBEDDING: table, **layers, "model.norm.weight": (config.hidden_size,), HEAD: table}


def linear_shapes(config: ModelConfig, index: int) -> dict[str, tuple[int, int, bool]]:
    """The outputs and inputs of each of a layer's linear layers but its experts', and whether it has a bias."""
    hidden, inner = config.hidden_size, config.feed_forward_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    attention = {
        "self_attn.q_proj": (queries, hidden, config.qkv_bias),
        "self_attn.k_proj": (keys, hidden, config.qkv_bias),
        "self_attn.v_proj": (keys, hidden, config.qkv_bias),
        "self_attn.o_proj": (hidden, queries, config.output_bias),
    }
    if config.mixture and index in config.mixture.layers:
        return attention
    return attention | {
        "mlp.gate_proj": (inner, hidden, config.feed_forward_bias),
        "mlp.up_proj": (inner, hidden, config.feed_forward_bias),
        "mlp.down_proj": (hidden, inner, config.feed_forward_bias),
    }


def _layer_shapes(config: ModelConfig, index: int) -> Shapes:
    hidden = config.hidden_size
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, (outputs, inputs, bias) in linear_shapes(config, index).items():
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)
    if config.head_norms:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (config.head_size,)
    if (mixture := config.mixture) and index in mixture.layers:
        shapes[f"{mixture.block}.gate.weight"], inner = (mixture.experts, hidden), mixture.expert_size
        for expert in range(mixture.experts):
            for name, shape in zip(mixture.projections, [(inner, hidden)] * 2 + [(hidden, inner)], strict=True):
                shapes[f"{mixture.block}.experts.{expert}.{name}.weight"] = shape
    return shapes
