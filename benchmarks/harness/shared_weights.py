"""A random checkpoint of any size that takes seconds to make, because its layers and experts share stored tensors.

Each layer still loads its own copy, so a step reads as many bytes as it would with trained weights. The values are
scaled so that each token keeps a hidden state of its own in every layer. Otherwise all would choose the same experts.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file

from baton.kernels.fp8 import BLOCK, FP8
from baton.models.decoder import EMBEDDING, HEAD
from baton.models.registry import build_model
from baton.quantization.fp4 import MXFP4_GROUP
from baton.store.weights import files
from baton.store.weights.checkpoint import Checkpoint, read_checkpoint
from benchmarks.harness.random_model import random_matrix

Format = Literal["bf16", "fp8 by channel", "fp8 by block", "mxfp4 experts"]

_QUANTIZATION_CONFIGS: dict[Format, dict[str, Any] | None] = {
    "bf16": None,
    "fp8 by channel": {"quant_method": "fp8"},
    "fp8 by block": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]},
    "mxfp4 experts": {"quant_method": "mxfp4"},
}
_LOGIT_STD = 2.5  # so that top-p keeps many tokens, and far from all
_FP8_STD = 64.0  # of the stored values, which leaves 7 standard deviations to FP8's largest
_FP4_STD = 2.9  # of the values of uniformly random codes
_NUMBER = re.compile(r"\.\d+\.")


def shared_checkpoint(folder: Path, config: dict[str, Any], weight_format: Format = "bf16") -> Checkpoint:
    """It writes one layer of each kind, one expert, the embedding and every router."""
    shapes, generator = build_model(config).checkpoint_shapes(), torch.Generator().manual_seed(0)
    made: dict[str, dict[str, torch.Tensor]] = {}  # by source, and by the ending that is added to its name
    sources: dict[str, str] = {}
    for name, shape in shapes.items():
        if (source := _source(name)) not in made:
            made[source] = _random_tensors(source, shape, config["num_hidden_layers"], weight_format, generator)
        sources |= {name + ending: source + ending for ending in made[source]}
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name + ending: it for name in made for ending, it in made[name].items()}, folder / files.WEIGHTS)
    stated = config | {"quantization_config": _QUANTIZATION_CONFIGS[weight_format]}
    (folder / files.CONFIG).write_text(json.dumps(stated))
    checkpoint = read_checkpoint(folder, tokenizer=False)
    # Each name gets an object of its own, since the loader takes names with the same one for tied weights.
    tensors = {name: replace(checkpoint.tensors[source]) for name, source in sources.items()}
    return replace(checkpoint, tensors=tensors | {HEAD: tensors[EMBEDDING]})


def _source(name: str) -> str:
    """The stored tensor that stands for this one."""
    if name.endswith((".mlp.gate.weight", ".mlp.router.weight")):
        return name
    return EMBEDDING if name == HEAD else _NUMBER.sub(".0.", name)


def _random_tensors(
    name: str, shape: tuple[int, ...], layers: int, weight_format: Format, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    if name == "model.norm.weight":  # The head is the embedding. Without the signs, a token would predict itself.
        signs = torch.randn(shape, generator=generator).sign()
        return {"": (signs * _LOGIT_STD / math.sqrt(shape[0])).bfloat16()}
    if len(shape) == 1:
        return {"": torch.full(shape, 0 if name.endswith("bias") else 1, dtype=torch.bfloat16)}
    std = 1.0 if name == EMBEDDING else 1 / math.sqrt(math.prod(shape[1:]))
    if name.endswith((".o_proj.weight", ".out_proj.weight", ".down_proj.weight")):  # Equal layers add up in step.
        std /= layers
    if weight_format == "mxfp4 experts" and ".experts." in name:
        codes = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8, generator=generator)
        exponent = 127 + round(math.log2(std / _FP4_STD))
        return {"_packed": codes, "_scale": codes.new_full((shape[0], shape[1] // MXFP4_GROUP), exponent)}
    if weight_format.startswith("fp8") and name.endswith("_proj.weight"):
        scales = [math.ceil(size / BLOCK) for size in shape] if weight_format == "fp8 by block" else [shape[0], 1]
        return {"": random_matrix(shape, _FP8_STD, FP8, generator), "_scale": torch.full(scales, std / _FP8_STD)}
    return {"": random_matrix(shape, std, torch.bfloat16, generator)}
