"""The configs and tensor tables of published models, from tests/models/real_configs/."""

import json
import math
import re
import tomllib
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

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
