"""An adapter as PEFT saves it, checked against the model."""

import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from baton.models.base import CausalLM
from baton.quantization.base import WeightShard
from baton.store.weights import files
from baton.store.weights.source import is_folder
from baton.utils.errors import BatonError

MAX_RANK = 512
MAX_ADAPTER_BYTES = 4 << 30

Targets = dict[str, WeightShard]  # the matrices that an adapter may change, by name

_DECODER = r"(?:model\.|backbone\.|(?:model\.)?language_model\.(?:model\.)?)?"  # as the model's class names it
_TENSOR = re.compile(rf"base_model\.model\.({_DECODER}layers\.([0-9]{{1,4}})\.(.+))\.lora_([AB])\.weight")
# Each of these, where it is set, changes more than the sum of a layer and two small products.
_FEATURES = (
    "use_dora use_qalora use_bdlora lora_bias fan_in_fan_out modules_to_save layer_replication target_parameters "
    "trainable_token_indices alora_invocation_tokens arrow_config"
)
_CHANGES_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"
_QUANTISED = re.compile(r"^meta-|-(unsloth|bnb|fp8|(nv|mx)?fp4|int[48]|w[48]a(4|8|16)|awq|gptq|quantized)\b.*")


@dataclass(frozen=True)
class LoRAWeights:
    digest: str
    ranks: dict[str, int]  # by the name of a matrix, in the order of Targets
    values: Tensor  # flat: for each of those, A and then B with its scale


class _AdapterConfig(msgspec.Struct):
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    base_model_name_or_path: str | None = None


def lora_targets(model: CausalLM) -> Targets:
    return {matrix.name: matrix for layer in model.lora_layers() for matrix in layer.matrices()}


def read_adapter(folder: Path, targets: Targets, dtype: torch.dtype, model_names: Collection[str]) -> LoRAWeights:
    """`model_names` are what the model is known by. With none, only the shapes can show a wrong base."""
    if not targets:
        raise BatonError("LoRA adapters need a native implementation, and this model runs on the transformers fallback")
    stated = _read_config(folder / files.ADAPTER_CONFIG, model_names)
    content, tensors = _read_weights(path := folder / files.ADAPTER_WEIGHTS)
    ranks, parts, scales = {}, [], []
    pairs = dict(_by_target(tensors, targets, path))
    for module, (_, (outputs, inputs), _, _) in targets.items():
        (own_name, down), (_, up) = (pairs.get((module, part), (module, None)) for part in "AB")
        if down is None and up is None:
            continue
        rank = ranks[module] = int(_by_pattern(stated.rank_pattern, own_name, stated.r))
        if not 0 < rank <= MAX_RANK:
            raise BatonError(f"{path}: {module} has rank {rank}, and Baton takes from 1 to {MAX_RANK}")
        if down is None or up is None or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            found = " and ".join("nothing" if each is None else str(list(each.shape)) for each in (down, up))
            raise BatonError(
                f"{path}: {module} has {found}, but this model and rank call for {[rank, inputs]} and {[outputs, rank]}"
            )
        scales.append(
            _by_pattern(stated.alpha_pattern, own_name, stated.lora_alpha)
            / (math.sqrt(rank) if stated.use_rslora else rank)
        )
        parts += [down.to(dtype).flatten(), (up.float() * scales[-1]).to(dtype).flatten()]
    if not parts or not (values := torch.cat(parts)).isfinite().all():
        raise BatonError(f"{path} has {'weights that are not finite' if parts else 'no weights'}")
    return LoRAWeights(hashlib.sha256(content + json.dumps(scales).encode()).hexdigest()[:32], ranks, values)


def _read_config(path: Path, model_names: Collection[str]) -> _AdapterConfig:
    given = files.read_json(path)
    refused = [name for name in _FEATURES.split() if given.get(name)]
    refused += [
        name for name, usual in [("peft_type", "LORA"), ("bias", "none")] if given.get(name) not in (None, usual)
    ]
    refused += ["init_lora_weights"] * str(given.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if refused:
        raise BatonError(f"{path}: {refused[0]} is {given[refused[0]]!r:.80}. Baton has only plain LoRA and rsLoRA.")
    try:
        stated = msgspec.convert(given, _AdapterConfig)
    except msgspec.ValidationError as error:
        raise BatonError(f"{path}: {error}") from None
    base = stated.base_model_name_or_path or ""
    if model_names and base.count("/") == 1 and not is_folder(base) and _stem(base) not in map(_stem, model_names):
        raise BatonError(
            f"{path}: base_model_name_or_path is {base!r:.200}, and this model is {next(iter(model_names))}"
        )
    return stated


def _stem(name: str) -> str:
    """A model keeps its adapters when it is copied to another owner, or quantised."""
    return _QUANTISED.sub("", name.rpartition("/")[2].lower())


def _read_weights(path: Path) -> tuple[bytes, dict[str, Tensor]]:
    """The file's digest, and its tensors. It is read once, since it may be replaced at any moment."""
    if not path.exists() and path.with_suffix(".bin").exists():
        raise BatonError(f"Baton does not read {path.with_suffix('.bin')}: save the adapter as safetensors")
    if len(content := files.read_start(path, MAX_ADAPTER_BYTES + 1)) > MAX_ADAPTER_BYTES:
        raise BatonError(f"{path} is larger than {MAX_ADAPTER_BYTES >> 30} GiB")
    try:
        return hashlib.sha256(content).digest(), safetensors.torch.load(content)
    except (SafetensorError, KeyError, ValueError) as error:
        raise BatonError(f"{path} is cut off or is not a safetensors file: {error}") from None


def _by_target(
    tensors: dict[str, Tensor], known: Collection[str], path: Path
) -> Iterator[tuple[tuple[str, str], tuple[str, Tensor]]]:
    """From a target and "A" or "B", to the adapter's own name for that module and the tensor."""
    for name, tensor in sorted(tensors.items()):
        if (
            not (found := _TENSOR.fullmatch(name))
            or (target := f"model.layers.{int(found[2])}.{found[3]}") not in known
        ):
            raise BatonError(
                f"{path} has {name!r:.200}. Baton adapts this model's attention projections and MLPs, "
                "and not embeddings, the output head or experts."
            )
        if not tensor.is_floating_point():
            raise BatonError(f"{path}: {name} is {tensor.dtype}, and must be floats")
        yield (target, found[4]), (found[1], tensor)


def _by_pattern(patterns: dict[str, Any] | None, module: str, usual: float) -> float:
    """PEFT takes the first whose expression matches the end of the name, from a dot on."""
    try:
        return next((value for key, value in (patterns or {}).items() if re.search(rf"(^|\.)({key})$", module)), usual)
    except re.error as error:
        raise BatonError(
            f"{files.ADAPTER_CONFIG}: the pattern {error.pattern!r:.200} is not valid: {error.msg}"
        ) from None
