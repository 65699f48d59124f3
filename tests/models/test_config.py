import pytest

from baton.models.registry import build_model
from baton.utils.errors import BatonError

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "architecture Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architecture LlamaForSequenceClassification"),
        ({"model_type": None}, "model_type None"),
        ({"architectures": 3}, "architectures"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, r"rotary type 'dynamic' \(rope_scaling\)"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "64 numbers in short_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "for each layer type"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "needs a factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "rope_scaling: .*factor"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantisation 'bitsandbytes'"),
        ({"quantization": {"bits": 4}}, "quantisation {'bits': 4}"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"head_dim": 63}, "head_dim"),
        ({"model_type": "qwen2", "use_sliding_window": True, "layer_types": ["full_attention"]}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"]}, "linear_attention"),
    ],
)
def test_what_baton_cannot_compute_is_refused_by_name(changes, message):
    with pytest.raises(BatonError, match=message):
        build_model({"model_type": "llama"} | changes)


def test_yarn_extends_the_context():
    assert build_model({"model_type": "qwen2", "rope_scaling": YARN}).context_tokens == 131072


def test_added_scaling_keeps_the_checkpoints_theta():
    saved = {"model_type": "qwen3", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    rotary = build_model(saved | {"rope_scaling": YARN}).layers[0].self_attn.rotary.rope
    assert (rotary.rope_type, rotary.rope_theta) == ("yarn", 1e6)


def test_numbers_as_yaml_reads_them():
    config = build_model({"model_type": "llama", "rope_theta": "1e6", "max_position_embeddings": 4096.0})
    assert (config.layers[0].self_attn.rotary.rope.rope_theta, config.context_tokens) == (1e6, 4096)
