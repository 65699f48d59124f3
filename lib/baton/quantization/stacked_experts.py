"""Gives each expert its own tensor names, where a checkpoint keeps all of a layer's experts in one tensor."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

from baton.store.weights.checkpoint import StoredTensor
from baton.utils.errors import BatonError

MAX_EXPERTS = 4096  # in a layer
STACKED_NAMES = {f"experts.{name}": name for name in ("gate_up_proj", "up_proj", "down_proj")}
# What follows a stacked matrix's name, and what a single matrix calls that tensor. Any other ending stays as it is.
_ENDINGS = {"": "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


def unstack_experts(
    tensors: Mapping[str, StoredTensor], names: Mapping[str, str] = STACKED_NAMES, transposed: bool = False
) -> dict[str, StoredTensor]:
    """Replaces `mlp.experts.down_proj` with a view for each expert, such as `mlp.experts.3.down_proj.weight`.

    Its scales and bias are treated alike, and other tensors stay. `names` maps the end of a stacked matrix's name to
    the name of one expert's matrix. With `transposed`, the checkpoint has [experts, inputs, outputs], except in MXFP4.
    """
    stacked = re.compile(rf"(.*)\.({'|'.join(map(re.escape, names))})(?:[._](\w+))?")
    found = {name: match for name in tensors if (match := stacked.fullmatch(name))}
    counts = {match.group(1, 2): shape[0] for name, match in found.items() if len(shape := tensors[name].shape) > 2}
    result = dict(tensors)
    for name, match in found.items():
        stored, (layer, matrix, ending) = tensors[name], match.groups("")
        if (count := counts.get((layer, matrix), 0)) > MAX_EXPERTS:
            raise BatonError(f"{stored.path}: {stored.name} has {count} experts, and the limit is {MAX_EXPERTS}")
        if stored.shape[:1] == (count,):
            flip = transposed and len(stored.shape) == 3 and ending != "scales"
            shape = stored.shape[:0:-1] if flip else stored.shape[1:]
            views = [replace(stored, shape=shape, index=number, transposed=flip) for number in range(count)]
        elif count and math.prod(stored.shape) == 1:  # one scale for all experts
            views = [stored] * count
        else:
            continue
        del result[name]
        tail = f"{names[matrix]}.{_ENDINGS.get(ending, ending)}"
        result |= {f"{layer}.experts.{number}.{tail}": view for number, view in enumerate(views)}
    return result
