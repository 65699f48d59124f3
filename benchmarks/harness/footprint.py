"""What a model needs of a worker's memory, so that the rest can be told apart."""

from pathlib import Path
from typing import NamedTuple

import torch

from baton.config.settings import WorkerSettings
from baton.models.registry import build_model
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.store.weights.checkpoint import read_checkpoint
from benchmarks.harness.compression import bfloat16_share

MB = 1e6


class Footprint(NamedTuple):
    weight_bytes: int
    kv_spec: KVCacheSpec


def footprint(folder: Path, overrides: dict[str, int] | None = None) -> Footprint:
    """Of a checkpoint that is not quantized."""
    checkpoint = read_checkpoint(folder, overrides or {})
    weights = (model := build_model(checkpoint.config)).find_weights(checkpoint)
    kv_spec = model.kv_cache_spec(WorkerSettings.load(model=str(folder)).page_size, weights.dtype)
    plain = model.weight_bytes(weights, getattr(torch, weights.dtype), context_tokens=0)
    return Footprint(round(plain * (bfloat16_share() if weights.dtype == "bfloat16" else 1)), kv_spec)
