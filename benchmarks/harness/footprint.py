"""What a model needs of a worker's memory, so that the rest can be told apart."""

from pathlib import Path
from typing import NamedTuple

from baton.config.settings import WorkerSettings
from baton.layers.tensors import EMBEDDING, checkpoint_dtype, count_parameters, find_tensors
from baton.models.config import parse_config
from baton.protocol.kv_cache_spec import ELEMENT_BYTES, KVCacheSpec
from baton.store.weights.checkpoint import read_checkpoint

MB = 1e6


class Footprint(NamedTuple):
    weight_bytes: int
    layout: KVCacheSpec


def footprint(folder: Path, overrides: dict[str, int] | None = None) -> Footprint:
    checkpoint = read_checkpoint(folder, overrides or {})
    config = parse_config(checkpoint.config)
    layout = KVCacheSpec(
        layers=config.layers,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        page_size=WorkerSettings.load(model=str(folder)).page_size,
        dtype=(dtype := checkpoint_dtype(checkpoint, find_tensors(checkpoint, config)[EMBEDDING])),
    )
    return Footprint(count_parameters(config, config.may_tie) * ELEMENT_BYTES[dtype], layout)
