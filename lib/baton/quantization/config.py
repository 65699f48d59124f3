"""Which quantisations config.json may state. Each tensor's own type and scales then say how it is stored."""

from typing import Any

from baton.utils.errors import BatonError

_BLOCK = [128, 128]
_ADVICE = "Baton reads FP8 (E4M3) with a scale for each tensor, each channel or each block of 128 x 128."


def is_fp8(config: dict[str, Any]) -> bool:
    """Any other quantisation is refused."""
    for key in ("quantization_config", "compression_config", "quantization"):
        if not (stated := config.get(key)):
            continue
        method = stated.get("quant_method", stated) if isinstance(stated, dict) else stated
        if not isinstance(stated, dict) or method not in ("fp8", "compressed-tensors"):
            raise BatonError(f"The quantisation {method!r} ({key}) is not supported. {_ADVICE}")
        for name, value, allowed in _qwen_terms(stated) if method == "fp8" else _compressed_terms(stated):
            if value not in allowed:
                raise BatonError(
                    f"The quantisation {method!r} ({key}) with {name} {value!r:.80} is not supported. {_ADVICE}"
                )
        return True
    return False


_Terms = list[tuple[str, object, list[object]]]  # each with its value, and those that are allowed


def _qwen_terms(stated: dict[str, Any]) -> _Terms:
    return [
        ("fmt", stated.get("fmt"), [None, "e4m3"]),
        ("weight_block_size", stated.get("weight_block_size"), [None, _BLOCK]),
    ]


def _compressed_terms(stated: dict[str, Any]) -> _Terms:
    terms: _Terms = [
        ("sparsity_config", _mapping(stated.get("sparsity_config")).get("format"), [None, "dense"]),
        ("transform_config", stated.get("transform_config"), [None, {}]),
    ]
    for group in _mapping(stated.get("config_groups")).values():
        if weights := _mapping(_mapping(group).get("weights")):
            terms += [
                ("weights of type", f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", ["float8"]),
                ("symmetric", weights.get("symmetric", True), [True]),
                ("strategy", weights.get("strategy"), [None, "tensor", "channel", "block"]),
                ("block_structure", weights.get("block_structure"), [None, _BLOCK, "128x128"]),
            ]
    return terms


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
