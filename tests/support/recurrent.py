"""Tiny models with recurrent layers. Their heads divide among up to four ranks."""

_DELTA_NET = {
    "num_hidden_layers": 5,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_MAMBA = {
    "architecture": "nemotron_h",
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 4,
    "ssm_state_size": 32,
    "chunk_size": 16,
}
RECURRENT_MODELS = {
    "qwen3-next": {"architecture": "qwen3_next", **_DELTA_NET, **_EXPERTS, "mlp_only_layers": [1]},
    "qwen3.5": {"architecture": "qwen3_5_text", **_DELTA_NET},
    "qwen3.5 moe": {"architecture": "qwen3_5_moe_text", **_DELTA_NET, **_EXPERTS},
    "nemotron-h": _MAMBA | {"hybrid_override_pattern": "M-M*-M-"},
    "nemotron 3": _MAMBA
    | {
        "hybrid_override_pattern": "ME*EME",
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 48,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
    },
}
