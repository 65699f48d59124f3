"""The configs and tensor tables of published models, from tests/models/real_configs/."""

import json
import math
import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

from tokenizers import Tokenizer, models

FOLDER = Path(__file__).parents[1] / "models" / "real_configs"
ITEM_BYTES = {"F32": 4, "I32": 4, "I64": 8, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1, "I8": 1}


@dataclass(frozen=True)
class RealModel:
    """The README beside the files explains the fields."""

    model: str
    config: dict
    config_from: str
    tensors: str = ""
    tensors_from: str = ""
    count: int | None = None
    values: int | None = None
    unused: str = "$^"
    quant_config: str | None = None

    @cached_property
    def table(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """Each tensor's dtype and shape."""
        table = {}
        for dtype, shape, pattern in map(str.split, self.tensors.splitlines()):
            table |= dict.fromkeys(expand(pattern), (dtype, tuple(map(int, re.findall(r"\d+", shape)))))
        return table

    @property
    def used_bytes(self) -> int:
        """The size of the tensors that serving text needs."""
        unused = re.compile(self.unused).match
        return sum(
            ITEM_BYTES[dtype] * math.prod(shape) for name, (dtype, shape) in self.table.items() if not unused(name)
        )

    def files(self, shards: int = 1) -> dict[str, "bytes | Shard"]:
        """Its repository, with a tokenizer of one token. One with no table gets a single tensor."""
        table = self.table or {"lm_head.weight": ("BF16", (1,))}
        names, each = list(table), -(-len(table) // shards)
        parts = {f"model-{first}.safetensors": names[first : first + each] for first in range(0, len(names), each)}
        texts = {
            "config.json": json.dumps(self.config),
            "hf_quant_config.json": self.quant_config,
            "tokenizer.json": Tokenizer(models.BPE({"a": 0}, [])).to_str(),
            "model.safetensors.index.json": json.dumps(
                {"weight_map": {name: shard for shard, part in parts.items() for name in part}}
            ),
        }
        weights = {shard: Shard({name: table[name] for name in part}) for shard, part in parts.items()}
        return {name: text.encode() for name, text in texts.items() if text} | weights


class Shard:
    """Stands for the bytes of a safetensors file whose tensors are zeros. Only its header takes memory."""

    def __init__(self, table):
        entries, end = {}, 0
        for name, (dtype, shape) in table.items():
            start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(entries).encode()
        self.header = len(text).to_bytes(8, "little") + text
        self._size = len(self.header) + end

    def __len__(self):
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        return self.header[span].ljust(len(range(self._size)[span]), b"\0")


def real_model(name: str) -> RealModel:
    fields = tomllib.loads((FOLDER / f"{name}.toml").read_text())
    return RealModel(**fields | {"config": json.loads(fields["config"])})


def real_model_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def expand(pattern: str) -> list[str]:
    """Braces hold alternatives. Each is a word, `first..last` or `first..last..step`."""

    def choices(alternative: str) -> list[str]:
        if ".." not in alternative:
            return [alternative]
        first, last, *step = map(int, alternative.split(".."))
        return list(map(str, range(first, last + 1, *step)))

    parts = re.split("[{}]", pattern)
    options = [[it for each in part.split(",") for it in choices(each)] for part in parts]
    return list(map("".join, product(*options)))
