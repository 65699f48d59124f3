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
from baton.store.weights import files
from baton.store.weights.checkpoint import Checkpoint, read_checkpoint
from benchmarks.harness.random_model import random_matrix

Fp8Scales = Literal["channel", "block"]

_LOGIT_STD = 2.5  # so that top-p keeps many tokens, and far from all
_FP8_STD = 64.0  # of the stored values, which leaves 7 standard deviations to FP8's largest
_NUMBER = re.compile(r"\.\d+\.")


def shared_checkpoint(folder: Path, config: dict[str, Any], fp8: Fp8Scales | None = None) -> Checkpoint:
    """For Llama's and Qwen3's tensor names. It writes one layer, one expert, the embedding and every router."""
    shapes, generator = build_model(config).checkpoint_shapes(), torch.Generator().manual_seed(0)
    stored: dict[str, torch.Tensor] = {}
    sources = {name: _source(name) for name in shapes}
    for name, shape in shapes.items():
        if (source := sources[name]) not in stored:
            stored |= _random_tensors(source, shape, config["num_hidden_layers"], fp8, generator)
        if f"{source}_scale" in stored:
            sources[f"{name}_scale"] = f"{source}_scale"
    if fp8:
        blocks = [BLOCK, BLOCK] if fp8 == "block" else None
        config = config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": blocks}}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / files.WEIGHTS)
    (folder / files.CONFIG).write_text(json.dumps(config))
    checkpoint = read_checkpoint(folder, tokenizer=False)
    # Each name gets an object of its own, since the loader takes names with the same one for tied weights.
    tensors = {name: replace(checkpoint.tensors[source]) for name, source in sources.items()}
    return replace(checkpoint, tensors=tensors | {HEAD: tensors[EMBEDDING]})


def _source(name: str) -> str:
    """The stored tensor that stands for this one."""
    if name.endswith(".mlp.gate.weight"):
        return name
    return EMBEDDING if name == HEAD else _NUMBER.sub(".0.", name)


def _random_tensors(
    name: str, shape: tuple[int, ...], layers: int, fp8: Fp8Scales | None, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    if name == "model.norm.weight":  # The head is the embedding. Without the signs, a token would predict itself.
        signs = torch.randn(shape, generator=generator).sign()
        return {name: (signs * _LOGIT_STD / math.sqrt(shape[0])).bfloat16()}
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    std = 1.0 if name == EMBEDDING else 1 / math.sqrt(shape[1])
    if name.endswith(("o_proj.weight", "down_proj.weight")):  # Equal layers add up in step.
        std /= layers
    if not fp8 or not name.endswith("_proj.weight"):
        return {name: random_matrix(shape, std, torch.bfloat16, generator)}
    scales = [math.ceil(size / BLOCK) for size in shape] if fp8 == "block" else [shape[0], 1]
    return {name: random_matrix(shape, _FP8_STD, FP8, generator), f"{name}_scale": torch.full(scales, std / _FP8_STD)}
