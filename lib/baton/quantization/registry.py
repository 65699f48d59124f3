"""From config.json to the weight formats that its checkpoint may use. What none can read is refused by name."""

from collections.abc import Callable, Iterable
from typing import Any

from baton.kernels.fp8 import BLOCK
from baton.kernels.quantized import GROUP_MULTIPLE
from baton.quantization.awq import AwqFormat
from baton.quantization.base import WeightFormat
from baton.quantization.compressed_int import CompressedIntFormat
from baton.quantization.fp4 import MXFP4_GROUP, NVFP4_GROUP, Mxfp4Format, Nvfp4Format
from baton.quantization.fp8 import Fp8Format
from baton.quantization.gptq import GptqFormat
from baton.quantization.unquantized import UnquantizedFormat
from baton.utils.errors import BatonError

Settings = dict[str, Any]

QUANTIZATION_KEYS = "quantization_config", "compression_config", "quantization"  # of config.json
_COMPRESSED_FORMATS = [None, "dense", "mixed-precision"] + [
    f"{kind}-quantized" for kind in ("float", "int", "naive", "pack", "mxfp4-pack", "nvfp4-pack")
]
# quant_algos that can run weight-only
_MODELOPT_ALGORITHMS = [
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
]


class UnsupportedQuantizationError(ValueError):
    """A variant of a method that Baton lacks. The message names the setting and its value."""


def weight_formats(config: Settings) -> list[WeightFormat]:
    """Each matrix uses the first of these that `stores` it."""
    for key in QUANTIZATION_KEYS:
        if not (stated := config.get(key)):
            continue
        method = _method(stated)
        try:
            if isinstance(stated, dict) and isinstance(method, str) and method in METHODS:
                return [*METHODS[method](stated), UnquantizedFormat()]
            variant, advice = "", f"quant_method={', '.join(METHODS)}"
        except UnsupportedQuantizationError as error:
            variant, advice = f" with {error.args[0]}", error.args[1]
        raise BatonError(f"The quantisation {method!r:.200} ({key}){variant} is not supported. Supported: {advice}.")
    return [UnquantizedFormat()]


def _method(stated: object) -> object:
    if not isinstance(stated, dict):
        return stated
    from_modelopt = "quant_algo" in stated or _mapping(stated.get("producer")).get("name") == "modelopt"
    return stated.get("quant_method") or ("modelopt" if from_modelopt else stated)


def _fp8(settings: Settings) -> list[WeightFormat]:
    _require("fmt", settings.get("fmt"), [None, "e4m3", "float8_e4m3fn"])
    _require("weight_block_size", settings.get("weight_block_size"), [None, [BLOCK, BLOCK]])
    return [Fp8Format()]


def _compressed_tensors(settings: Settings) -> list[WeightFormat]:
    _require("sparsity_config format", _mapping(settings.get("sparsity_config")).get("format"), [None, "dense"])
    _require("transform_config", settings.get("transform_config") or None, [None])
    groups = [_mapping(each) for each in _mapping(settings.get("config_groups")).values()]
    integers = []
    for group in [settings, *groups]:
        _require("format", group.get("format"), _COMPRESSED_FORMATS)
    for weights in filter(None, (_mapping(group.get("weights")) for group in groups)):
        kind, strategy = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", weights.get("strategy")
        _require("weight type", kind, ["float8", "float4", "int8", "int4"])
        if kind.startswith("int"):
            _require(f"{kind} strategy", strategy, [None, "tensor", "channel", "group"])
            integers.append(weights)
            continue
        _require(f"{kind} symmetric", weights.get("symmetric", True), [True])
        if kind == "float4":
            _require("float4 group_size", weights.get("group_size"), [NVFP4_GROUP, MXFP4_GROUP])
        else:
            _require("float8 strategy", strategy, [None, "tensor", "channel", "block"])
            _require("block_structure", weights.get("block_structure"), [None, [BLOCK, BLOCK], "128x128"])
    formats: list[WeightFormat] = [Fp8Format(), Nvfp4Format(), Mxfp4Format()]
    if integers:
        bits = frozenset(int(each.get("num_bits", 8)) for each in integers)
        asymmetric = not any(each.get("symmetric", True) for each in integers)
        formats.append(CompressedIntFormat(bits, _group_sizes(integers), asymmetric))
    return formats


def _modelopt(settings: Settings) -> list[WeightFormat]:
    settings = _mapping(settings.get("quantization")) or settings
    algorithm, layers = settings.get("quant_algo"), _mapping(settings.get("quantized_layers"))
    for layer in map(_mapping, layers.values()) if algorithm == "MIXED_PRECISION" else [settings]:
        _require("quant_algo", layer.get("quant_algo"), [None, *_MODELOPT_ALGORITHMS])
    return [Fp8Format(), Nvfp4Format(), Mxfp4Format(), CompressedIntFormat(frozenset({8}))]


def _awq(settings: Settings) -> list[WeightFormat]:
    _require("bits", settings.get("bits", settings.get("w_bit", 4)), [4])
    for name in ("version", "format", "checkpoint_format"):
        _require(name, str(settings.get(name) or "gemm").lower(), ["gemm"])
    if settings.get("backend") == "llm-awq":
        raise UnsupportedQuantizationError("backend 'llm-awq'", "any other backend")
    return [AwqFormat(_group_sizes([{"group_size": settings.get("q_group_size", 128)} | settings]))]


def _gptq(settings: Settings) -> list[WeightFormat]:
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require("checkpoint_format", version, ["gptq", "gptq_v2"])
    _require("is_marlin_format", settings.get("is_marlin_format", False), [False, None])
    _require("pack_dtype", settings.get("pack_dtype"), [None, "int32"])
    for name in ("adapter", "rotation"):
        _require(name, settings.get(name) or None, [None])
    layers = [settings, *(settings | _mapping(each) for each in _mapping(settings.get("dynamic")).values())]
    for layer in layers:
        _require("bits", layer.get("bits"), [4, 8])
    bits, act_order = frozenset(int(each["bits"]) for each in layers), any(each.get("desc_act") for each in layers)
    sizes = _group_sizes({"group_size": 128} | each for each in layers)
    return [GptqFormat(bits, sizes, act_order, version=2 if version == "gptq_v2" else 1)]


# By quant_method. Each returns the formats that such a checkpoint may mix, or raises UnsupportedQuantizationError.
METHODS: dict[str, Callable[[Settings], list[WeightFormat]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": lambda _: [Mxfp4Format()],
    "awq": _awq,
    "gptq": _gptq,
}


def _group_sizes(layers: Iterable[Settings]) -> frozenset[int]:
    """None and -1 mean a whole row."""
    sizes = [size for each in layers if (size := each.get("group_size")) not in (None, -1)]
    for size in sizes:
        if type(size) is not int or size <= 0 or size % GROUP_MULTIPLE:
            raise UnsupportedQuantizationError(
                f"group_size {size!r:.80}", f"group_size=-1 or multiples of {GROUP_MULTIPLE}"
            )
    return frozenset(sizes)


def _require(name: str, value: object, readable: list[Any]) -> None:
    if value not in readable:
        others = ", ".join(repr(each) for each in readable if each is not None)
        raise UnsupportedQuantizationError(f"{name} {value!r:.80}", f"{name}={others}" if others else f"{name} unset")


def _mapping(value: object) -> Settings:
    return value if isinstance(value, dict) else {}
