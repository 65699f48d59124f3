"""The tensors that a config calls for, matched against those that a checkpoint has."""

import math

from baton.core.errors import BatonError
from baton.core.layout import ELEMENT_BYTES, DType
from baton.engine.model.config import ModelConfig
from baton.store.checkpoint import Checkpoint, StoredTensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

STORED_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Shapes = dict[str, tuple[int, ...]]


def find_tensors(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, StoredTensor]:
    """Where each tensor lies. If a tied matrix was saved once, under either name, both names lead to it."""
    # A model that was saved without its head has no prefix.
    stored = {f"model.{name}": tensor for name, tensor in checkpoint.tensors.items()} | checkpoint.tensors
    if config.may_tie and (either := stored.get(EMBEDDING) or stored.get(HEAD)):
        stored = {EMBEDDING: either, HEAD: either} | stored
    shapes = tensor_shapes(config)
    if missing := [name for name in shapes if name not in stored]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise BatonError(f"{checkpoint.folder} lacks the tensor {missing[0]}{more}, which config.json calls for")
    for name, shape in shapes.items():
        tensor = stored[name]
        if tensor.dtype not in STORED_DTYPES:
            raise BatonError(
                f"{tensor.path}: {tensor.name} is stored as {tensor.dtype}. Baton reads {', '.join(STORED_DTYPES)}, "
                "and no quantisation."
            )
        if tensor.shape != shape:
            raise BatonError(
                f"{tensor.path}: {tensor.name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )
    return {name: stored[name] for name in shapes}


def checkpoint_dtype(checkpoint: Checkpoint, tensors: dict[str, StoredTensor]) -> DType:
    stated = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if stated in (None, "auto"):
        return STORED_DTYPES[tensors[EMBEDDING].dtype]
    for dtype in ELEMENT_BYTES:
        if stated == dtype:
            return dtype
    raise BatonError(f"config.json: the dtype {stated!r} is not supported. Set dtype to {' or '.join(ELEMENT_BYTES)}.")


def count_parameters(config: ModelConfig, tied: bool) -> int:
    return sum(math.prod(shape) for name, shape in tensor_shapes(config).items() if not (tied and name == HEAD))


def tensor_shapes(config: ModelConfig) -> Shapes:
    table = (config.vocab_size, config.hidden_size)
    layer = _layer_shapes(config)
    layers = {f"model.layers.{index}.{name}": layer[name] for index in range(config.layers) for name in layer}
    return {EMBEDDING: table, **layers, "model.norm.weight": (config.hidden_size,), HEAD: table}


def _layer_shapes(config: ModelConfig) -> Shapes:
    hidden, inner = config.hidden_size, config.feed_forward_size
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, outputs, inputs, bias in [
        ("self_attn.q_proj", queries, hidden, config.qkv_bias),
        ("self_attn.k_proj", keys, hidden, config.qkv_bias),
        ("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, queries, config.output_bias),
        ("mlp.gate_proj", inner, hidden, config.feed_forward_bias),
        ("mlp.up_proj", inner, hidden, config.feed_forward_bias),
        ("mlp.down_proj", hidden, inner, config.feed_forward_bias),
    ]:
        shapes[f"{name}.weight"] = (outputs, inputs)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)
    if config.head_norms:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (config.head_size,)
    return shapes
