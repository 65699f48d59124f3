"""Tiny models for the GPU back end, with the head and latent sizes of their releases, and the kernels that each takes.

Every token takes every expert, since in 16 bits a near tie could fall either way. The Triton kernels go by their own
names.
"""

import json

from tests.support.checkpoints import DEEPSEEK_V3, MOE_MODELS
from tests.support.families import FAMILIES
from tests.support.folders import edit_json
from tests.support.quantised import quantized_checkpoint
from tests.support.recurrent import RECURRENT_MODELS

EXPERTS, _RECURRENT = {"_sort_pairs", "_matmul", "_sum_parts"}, {"_convolve", "_scan_chunks", "_norm_and_store_history"}
_PAGED = {"_add_norm", "_store", "_attend"}
_LATENT = _PAGED | {"_complete_latent_qkv"}

_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_experts_per_tok": 2}
_LOCAL, _ROUTED = _SMALL | {"num_local_experts": 2}, _SMALL | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
_MLA = _ROUTED | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
_QWEN_MOE = {"num_experts": 2}
_PHI_3 = {"architecture": "phi3", "pad_token_id": 0, "num_attention_heads": 2, "head_dim": 96, "sliding_window": 6}
_DELTA_NET = _SMALL | {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GRANITE_H = _LOCAL | {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_n_groups": 1}
_NEMOTRON = RECURRENT_MODELS["nemotron 3"] | _ROUTED | {"mamba_num_heads": 4, "n_groups": 2}
_DENSE = "phi-4-mini", "smollm3", "olmo 2", "granite", "granite 4", "ministral 3"

GPU_MODELS = {
    "phi-3-mini": (_PHI_3 | {"num_hidden_layers": 2, "hidden_size": 192}, _PAGED),
    **{name: (FAMILIES[name], _PAGED) for name in _DENSE},
    "granite moe": (FAMILIES["granite moe"] | _LOCAL, _PAGED | EXPERTS),
    # The factor repeats its `rotary_dim`, which transformers 5.17 ignores.
    "minimax m2": (FAMILIES["minimax m2"] | _LOCAL | {"partial_rotary_factor": 0.5}, _PAGED | EXPERTS),
    "mixtral": (MOE_MODELS["mixtral"] | _LOCAL, _PAGED | EXPERTS),
    "qwen3 moe": (MOE_MODELS["qwen3_moe"] | _SMALL | _QWEN_MOE, _PAGED | EXPERTS),
    "narrow rotary": (
        FAMILIES["glm-4.5"] | {"num_hidden_layers": 1, "partial_rotary_factor": 0.375},
        _PAGED,
    ),
    "glm-4.5": (FAMILIES["glm-4.5"] | _ROUTED, _PAGED | EXPERTS),
    "gpt-oss": (FAMILIES["gpt-oss"] | _LOCAL, _PAGED | EXPERTS),
    "deepseek v3": (DEEPSEEK_V3 | _MLA, _LATENT | EXPERTS),
    **{name: (FAMILIES[name] | _MLA, _LATENT | EXPERTS) for name in ("kimi k2.5", "glm-4.7-flash")},
    "mistral 4": (FAMILIES["mistral 4"] | _MLA | {"kv_lora_rank": 256, "head_dim": 88}, _LATENT | EXPERTS),
    "qwen3-next": (RECURRENT_MODELS["qwen3-next"] | _DELTA_NET | _QWEN_MOE, _PAGED | _RECURRENT | EXPERTS),
    "qwen3.5": (RECURRENT_MODELS["qwen3.5"] | _DELTA_NET, _PAGED | _RECURRENT),
    "nemotron 3": (_NEMOTRON | {"hybrid_override_pattern": "M*-E"}, _PAGED | _RECURRENT | EXPERTS | {"_activate"}),
    "granite 4 h": (FAMILIES["granite 4 h"] | _GRANITE_H, _PAGED | _RECURRENT | EXPERTS),
}
# By the name of a quantized checkpoint, the element that its experts have in memory.
GPU_FORMATS = {
    "gpt-oss": "fp4",
    "modelopt-nvfp4": "fp4",
    "awq": "int4",
    "gptq": "int4",
    "packed int4": "int4",
    "int8 by channel": "int8",
    "modelopt-fp8": "fp8",
}


def gpu_format_checkpoint(folder, name):
    """As `quantized_checkpoint`. gpt-oss keeps only its first layer, since the interpreter is slow."""
    for each in (folders := quantized_checkpoint(folder, name)):
        config = json.loads((each / "config.json").read_text())
        experts = config.get("num_local_experts") or config["num_experts"]
        short = {"num_hidden_layers": 1, "layer_types": config["layer_types"][:1]} if name == "gpt-oss" else {}
        edit_json(each / "config.json", num_experts_per_tok=experts, **short)
    return folders
