"""The model that is measured unless another is named. A GPU needs a large one, and speed does not need real weights."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from baton.models.registry import build_model
from baton.store.weights import files
from baton.utils.errors import BatonError

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_PERIOD = 1_000_003  # a prime larger than any dimension, so that no two rows of a matrix are alike


def default_model(scratch_folder: str | Path) -> str:
    """A source for `baton serve`. On a GPU this writes 16 GB under `scratch_folder`, which the caller removes."""
    if not torch.cuda.is_available():
        return SMOLLM
    return str(write_random_model(Path(scratch_folder).absolute() / "random-llama-3-8b", LLAMA_3_8B))


def write_random_model(folder: Path, config: dict[str, Any]) -> Path:
    """Each tensor is a shard of its own, so that only one is in memory at a time."""
    shapes = build_model(config).checkpoint_shapes()
    folder.mkdir(parents=True, exist_ok=True)
    if (size := 2 * sum(map(math.prod, shapes.values()))) > shutil.disk_usage(folder).free:
        raise BatonError(f"{folder} has no space for {size / 1e9:.1f} GB of random weights")
    generator = torch.Generator().manual_seed(0)
    shards = {name: f"{name}.safetensors" for name in shapes}
    for name, shape in shapes.items():
        save_file({name: _random_weight(shape, generator)}, folder / shards[name])
    (folder / files.WEIGHTS_INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / files.CONFIG).write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    _numbered_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    return folder


def _random_weight(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Norms are ones, and a matrix keeps its input's scale."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    return random_matrix(shape, 1 / math.sqrt(shape[1]), torch.bfloat16, generator)


def random_matrix(shape: tuple[int, ...], std: float, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Normal values. Repeating a block is far quicker than drawing them all."""
    count = math.prod(shape)
    block = (std * torch.randn(min(count, _PERIOD), generator=generator)).to(dtype)
    return block.repeat(-(-count // len(block)))[:count].view(shape)


def _numbered_tokenizer(size: int) -> Tokenizer:
    """Token 7 is spelt <7>, so every token has text and is a chunk of a stream. Any other word is token 0."""
    tokenizer = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(size)}, unk_token="<0>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\d+>|\s*[^\s<]+"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
