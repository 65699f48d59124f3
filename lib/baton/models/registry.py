"""From a config.json to the model that it describes, with no weights yet."""

import re
from collections.abc import Callable
from typing import Any

from baton.config.hf_config import ENCODERS, VISION_FAMILIES, language_config, parse_vision
from baton.config.settings import ImplementationChoice
from baton.layers.parallel import SINGLE_RANK, TensorParallelGroup
from baton.models.base import CausalLM, architecture_name
from baton.models.config import ModelConfig, UnsupportedFeatureError
from baton.models.decoder import DecoderModel
from baton.models.deepseek_v3 import DeepseekV3Config, DeepseekV3ForCausalLM
from baton.models.gemma3 import Gemma3Config, Gemma3ForCausalLM
from baton.models.glm4_moe import Glm4MoeConfig, Glm4MoeLiteConfig, Glm4vMoeTextConfig
from baton.models.gpt_oss import GptOssConfig, GptOssForCausalLM
from baton.models.granite import GraniteConfig, GraniteForCausalLM, GraniteMoeConfig, GraniteMoeHybridConfig
from baton.models.llama import LlamaConfig, LlamaForCausalLM, MistralConfig, Qwen2Config, Qwen3Config
from baton.models.minimax_m2 import MiniMaxM2Config, MiniMaxM2ForCausalLM
from baton.models.ministral3 import Ministral3Config
from baton.models.mistral4 import Mistral4Config
from baton.models.mixtral import MixtralConfig, MixtralForCausalLM
from baton.models.nemotron_h import NemotronHConfig, NemotronHForCausalLM
from baton.models.olmo2 import Olmo2Config, Olmo2ForCausalLM
from baton.models.phi3 import Phi3Config
from baton.models.qwen3_moe import Qwen3MoeConfig
from baton.models.qwen3_next import Qwen3NextConfig, Qwen3NextForCausalLM, Qwen35Config, Qwen35MoeConfig
from baton.models.qwen_vl import Qwen2VLTextConfig, Qwen3VLMoeForCausalLM, Qwen3VLMoeTextConfig, Qwen3VLTextConfig
from baton.models.smollm3 import SmolLM3Config
from baton.models.vision_tower import VisionTower
from baton.quantization.registry import weight_formats
from baton.utils.errors import BatonError
from baton.utils.parsing import convert

# By config.json's model_type.
ARCHITECTURES: dict[str, tuple[type[ModelConfig], Callable[[Any, TensorParallelGroup], DecoderModel]]] = {
    "deepseek_v3": (DeepseekV3Config, DeepseekV3ForCausalLM),
    "gemma3_text": (Gemma3Config, Gemma3ForCausalLM),
    "glm4_moe": (Glm4MoeConfig, DeepseekV3ForCausalLM),
    "glm4_moe_lite": (Glm4MoeLiteConfig, DeepseekV3ForCausalLM),
    "glm4v_moe_text": (Glm4vMoeTextConfig, DeepseekV3ForCausalLM),
    "gpt_oss": (GptOssConfig, GptOssForCausalLM),
    "granite": (GraniteConfig, GraniteForCausalLM),
    "granitemoe": (GraniteMoeConfig, GraniteForCausalLM),
    "granitemoehybrid": (GraniteMoeHybridConfig, GraniteForCausalLM),
    "granitemoeshared": (GraniteMoeConfig, GraniteForCausalLM),
    "kimi_k2": (DeepseekV3Config, DeepseekV3ForCausalLM),
    "llama": (LlamaConfig, LlamaForCausalLM),
    "minimax_m2": (MiniMaxM2Config, MiniMaxM2ForCausalLM),
    "ministral3": (Ministral3Config, LlamaForCausalLM),
    "mistral": (MistralConfig, LlamaForCausalLM),
    "mistral4": (Mistral4Config, LlamaForCausalLM),
    "mixtral": (MixtralConfig, MixtralForCausalLM),
    "nemotron_h": (NemotronHConfig, NemotronHForCausalLM),
    "olmo2": (Olmo2Config, Olmo2ForCausalLM),
    "phi3": (Phi3Config, LlamaForCausalLM),
    "qwen2": (Qwen2Config, LlamaForCausalLM),
    "qwen2_5_vl_text": (Qwen2VLTextConfig, LlamaForCausalLM),
    "qwen2_vl_text": (Qwen2VLTextConfig, LlamaForCausalLM),
    "qwen3": (Qwen3Config, LlamaForCausalLM),
    "qwen3_5_moe_text": (Qwen35MoeConfig, Qwen3NextForCausalLM),
    "qwen3_5_text": (Qwen35Config, Qwen3NextForCausalLM),
    "qwen3_moe": (Qwen3MoeConfig, LlamaForCausalLM),
    "qwen3_next": (Qwen3NextConfig, Qwen3NextForCausalLM),
    "qwen3_vl_moe_text": (Qwen3VLMoeTextConfig, Qwen3VLMoeForCausalLM),
    "qwen3_vl_text": (Qwen3VLTextConfig, LlamaForCausalLM),
    "smollm3": (SmolLM3Config, LlamaForCausalLM),
}

# A language model, or one without its head. A reward model, or one that attends in both directions, is neither.
_CAUSAL_CLASS = re.compile(r".*ForCausalLM|(?!.*(For[A-Z]|Bi(directional|Encoder)?Model)).*Model")


def build_model(
    config: dict[str, Any], tp: TensorParallelGroup = SINGLE_RANK, implementation: ImplementationChoice = "native"
) -> CausalLM:
    """This rank's part of it. Whatever config.json shows that Baton cannot compute is refused by name."""
    convert(config.get("architectures") or [], list[str], "config.json: architectures")
    if implementation == "transformers":
        return _build_fallback(config, tp)
    if any(isinstance(part, dict) and part.get("index_topk") for part in (config, config.get("text_config"))):
        raise UnsupportedFeatureError(
            f"{architecture_name(config)} has sparse attention (index_topk), which Baton's engine does not compute"
        )
    try:
        return _build_native(config, tp)
    except UnsupportedFeatureError as lack:
        if implementation == "native":
            raise
        try:
            return _build_fallback(config, tp)
        except BatonError as refusal:
            raise BatonError(f"{str(refusal).rstrip('.')}. {lack}") from refusal


def _build_fallback(config: dict[str, Any], tp: TensorParallelGroup) -> CausalLM:
    from baton.models.transformers.model import TransformersForCausalLM  # It takes seconds, and much memory.

    return TransformersForCausalLM(config, tp)


def _build_native(config: dict[str, Any], tp: TensorParallelGroup) -> CausalLM:
    text = language_config(config)
    model_type, classes = str(text.get("model_type")), text.get("architectures")
    if model_type not in ARCHITECTURES or (classes and not any(map(_CAUSAL_CLASS.fullmatch, classes))):
        raise UnsupportedFeatureError(
            f"{architecture_name(text)} is not supported natively. Baton has the causal language models of "
            f"{', '.join(ARCHITECTURES)}; the vision models of {', '.join(VISION_FAMILIES)}; and the encoders of "
            f"{', '.join(ENCODERS)}."
        )
    weight_formats(text)
    config_class, model_class = ARCHITECTURES[model_type]
    model = model_class(parsed := convert(text, config_class, "config.json"), tp)
    if not tp.rank and (vision := parse_vision(config)):
        model.vision_tower = VisionTower(vision, parsed.hidden_size)
    return model
