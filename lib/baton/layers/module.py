"""The base class of layers and models.

A model is first built from its config alone. That is enough to check a checkpoint, size memory and plan the KV cache.
Only `load` reads weights.
"""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from baton.quantization.base import WeightShard

if TYPE_CHECKING:
    from baton.layers.weights import WeightLoader

Shapes = dict[str, tuple[int, ...]]


class Module:
    """Its children are the attributes that are modules, or lists of modules."""

    prefix: str = ""  # of its tensors' names in the checkpoint
    quantize_on_load = False  # whether `model.quantization` applies to its matrices, if it is in a decoder layer
    holds_vocabulary = False  # whether its matrix has a row for each token, and so its own format on load
    dequantizes = False  # whether it holds its matrices unquantized, whatever their format
    keeps_float32 = False  # Its matrices are loaded in float32, whatever the model's dtype.

    def tensors(self) -> Shapes:
        """The tensors that it reads and that are never quantized, by their full names."""
        return {}

    def matrices(self) -> list[WeightShard]:
        """The weights that it reads and that may be quantized."""
        return []

    def activations_per_token(self) -> int:
        """How many values it may hold at once for each token of a step."""
        return 0

    def load(self, weights: "WeightLoader") -> None:
        """Read its weights."""

    def modules(self) -> list["Module"]:
        """Itself and all its descendants, each once, in the order of their declaration."""
        found = [self]
        for value in vars(self).values():
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, Module):
                    found += child.modules()
        return list(dict.fromkeys(found))

    def checkpoint_shapes(self) -> Shapes:
        """The tensors of an unquantized checkpoint of it and its descendants."""
        shapes: Shapes = {}
        for module in self.modules():
            shapes |= {f"{each.name}.weight": each.shape for each in module.matrices()} | module.tensors()
        return shapes

    def replaced(self, replacements: Mapping["Module", "Module"]) -> Self:
        """A copy with some descendants replaced. It shares the weights of the rest."""

        def replace(value: Any) -> Any:
            if isinstance(value, Module):
                return replacements.get(value) or value.replaced(replacements)
            return list(map(replace, value)) if isinstance(value, list) else value

        result = copy.copy(self)
        vars(result).update({name: replace(value) for name, value in vars(self).items()})
        return result


class Parameter(Module):
    """A tensor that a model uses as it is."""

    def __init__(self, name: str, *shape: int) -> None:
        self.prefix, self.shape = name, shape

    def tensors(self) -> Shapes:
        return {self.prefix: self.shape}

    def load(self, weights: "WeightLoader") -> None:
        self.data = weights.tensor(self.prefix)
