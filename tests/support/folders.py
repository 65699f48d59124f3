"""Checkpoint folders that hold no real model, for tests that must not need torch."""

import json

import numpy
from safetensors.numpy import save

CONFIG = {"model_type": "llama", "eos_token_id": 2, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


def weights(value=1.0, names=("a", "b")):
    return save({name: numpy.full((4, 8), value, dtype=numpy.float32) for name in names})


def model_files(value=1.0, sharded=False):
    files = {"config.json": json.dumps(CONFIG).encode(), "tokenizer.json": b"{}"}
    if not sharded:
        return files | {"model.safetensors": weights(value)}
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    return files | {shard: weights(value, [name]) for name, shard in shards.items()}


def write_folder(folder, files):
    """A content of None leaves the file out."""
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    return folder


def edit_json(path, remove=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(content | changes))


def from_hub(model):
    """Treat it as read-only: it is the hub's cache."""
    from baton.store.weights.source import fetch_model

    return fetch_model(model)
