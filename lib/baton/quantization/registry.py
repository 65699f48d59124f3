"""From config.json to the weight formats that its checkpoint may use."""

from typing import Any

from baton.quantization.base import WeightFormat
from baton.quantization.fp8 import Fp8Weight
from baton.quantization.unquantized import UnquantizedWeight
from baton.utils.errors import BatonError

QUANTIZED_FORMATS: list[type[WeightFormat]] = [Fp8Weight]
QUANTIZATION_KEYS = "quantization_config", "compression_config", "quantization"  # of config.json
_ADVICE = "Baton reads FP8 (E4M3) with a scale for each tensor, each channel or each block of 128 x 128."


def weight_formats(config: dict[str, Any]) -> list[type[WeightFormat]]:
    """Each matrix uses the first of these that `stores` it. A quantization that none can read is refused."""
    for key in QUANTIZATION_KEYS:
        if not (stated := config.get(key)):
            continue
        method, variant = stated.get("quant_method", stated) if isinstance(stated, dict) else stated, ""
        for candidate in QUANTIZED_FORMATS if isinstance(stated, dict) else []:
            try:
                if candidate.matches_config(stated):
                    return [candidate, UnquantizedWeight]
            except ValueError as error:
                variant = f" with {error}"
        raise BatonError(f"The quantisation {method!r} ({key}){variant} is not supported. {_ADVICE}")
    return [UnquantizedWeight]
