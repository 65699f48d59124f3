"""A tiny config for each family of models, shaped like its release. Heads and experts divide among up to four ranks."""

from tests.support.checkpoints import DEEPSEEK_V3

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# The original context is short, so that the tests reach the positions whose queries are scaled.
MISTRAL_ROPE = YARN | {
    "rope_theta": 1e4,
    "factor": 512.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 16 for pair in range(24)],
    "long_factor": [2.0 + pair for pair in range(24)],
}
_GRANITE = {"embedding_multiplier": 1.7, "attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 0.8}
_GRANITE |= {"rms_norm_eps": 1e-3}  # large enough to show if the residual stream were held at another scale
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 64}
_GLM = {"moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
_ONE_GROUP = DEEPSEEK_V3 | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "embed_dim": 32, "intermediate_size": 32, "num_heads": 2}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
_M_ROPE = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [12, 10, 10]}


def _wrapper(model_type, tower):
    return {"wrapper": {"model_type": model_type, "vision_config": tower, "tie_word_embeddings": False}}


_PIXTRAL = _wrapper("mistral3", _TOWER | {"model_type": "pixtral", "head_dim": 16})
_QWEN3_TOWER = _QWEN_TOWER | {"out_hidden_size": 128, "deepstack_visual_indexes": [0]}

FAMILIES = {
    "phi-4-mini": {
        "architecture": "phi3",
        "hidden_size": 256,
        "pad_token_id": 0,
        "original_max_position_embeddings": 1024,
        "rope_parameters": LONG_ROPE,
    },
    "smollm3": {"architecture": "smollm3", "pad_token_id": 0, "no_rope_layer_interval": 2},
    "olmo 2": {"architecture": "olmo2"},
    "granite": {"architecture": "granite", **_GRANITE},
    "granite moe": {"architecture": "granitemoe", **_GRANITE, **_EXPERTS},
    "granite 4": {
        "architecture": "granitemoehybrid",
        "layer_types": ["attention"] * 3,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 96,
        **_GRANITE,
    },
    "granite 4 h": {
        "architecture": "granitemoehybrid",
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "shared_intermediate_size": 96,
        "mamba_n_heads": 16,
        "mamba_n_groups": 4,
        "mamba_d_state": 32,
        "mamba_chunk_size": 16,
        **_GRANITE,
        **_EXPERTS,
    },
    "gpt-oss": {
        "architecture": "gpt_oss",
        "num_hidden_layers": 4,
        "sliding_window": 6,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
        **_EXPERTS,
    },
    "glm-4.5": {"architecture": "glm4_moe", "attention_bias": True, "use_qk_norm": True, **_GLM},
    "glm-4.7-flash": _ONE_GROUP | {"architecture": "glm4_moe_lite"},
    "minimax m2": {"architecture": "minimax_m2", "rotary_dim": 32, **_EXPERTS},
    "kimi k2.5": _ONE_GROUP
    | {"architecture": "kimi_k2", "rope_parameters": YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}}
    | _wrapper("kimi_k25", _TOWER),
    "mistral 4": _ONE_GROUP
    | {"architecture": "mistral4", "head_dim": 40, "first_k_dense_replace": 0, "rope_parameters": MISTRAL_ROPE}
    | _PIXTRAL,
    "ministral 3": {"architecture": "ministral3", "rope_parameters": MISTRAL_ROPE, **_PIXTRAL},
}
# Multimodal models whose text model is one of an earlier family.
WRAPPED = {
    "mistral small 3": {"architecture": "mistral", "sliding_window": None, **_PIXTRAL},
    "glm-4.5v": {
        "architecture": "glm4v_moe_text",
        "rope_parameters": _M_ROPE | {"mrope_section": [4, 6, 6]},
        **_GLM,
        **_wrapper("glm4v_moe", _QWEN_TOWER | {"out_hidden_size": 128}),
    },
    "qwen2-vl": {
        "architecture": "qwen2_vl_text",
        "hidden_size": 256,
        "rope_parameters": _M_ROPE,
        **_wrapper("qwen2_vl", _QWEN_TOWER),
    },
    "qwen2.5-vl": {
        "architecture": "qwen2_5_vl_text",
        "hidden_size": 256,
        "rope_parameters": _M_ROPE,
        **_wrapper("qwen2_5_vl", _QWEN_TOWER | {"out_hidden_size": 256}),
    },
    "qwen3-vl": {
        "architecture": "qwen3_vl_text",
        "rope_parameters": _M_ROPE | {"mrope_interleaved": True},
        **_wrapper("qwen3_vl", _QWEN3_TOWER),
    },
    "qwen3-vl moe": {
        "architecture": "qwen3_vl_moe_text",
        "rope_parameters": _M_ROPE | {"mrope_interleaved": True},
        "num_experts": 8,
        "moe_intermediate_size": 32,
        **_wrapper("qwen3_vl_moe", _QWEN3_TOWER),
    },
}
