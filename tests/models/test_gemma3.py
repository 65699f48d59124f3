"""Gemma 3 against transformers. Each step gets only the pages of a sliding group that are within its window."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.support.checkpoints import GEMMA3, reference_logprobs, tiny_checkpoint
from tests.support.decoding import described, load, logprobs
from tests.support.folders import edit_json
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.steps import BACK_ENDS, assert_matches_transformers, make_prompts, make_runner

SLIDING, FULL = "sliding_attention", "full_attention"
ROPE = {SLIDING: {"rope_theta": 50.0}, FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e4}}
MODELS = {
    "plain": {},
    "tied, with a soft cap": {"tie_word_embeddings": True, "final_logit_softcapping": 2.0},
    "stated layers and RoPE": {"layer_types": [FULL, SLIDING, SLIDING, FULL, SLIDING], "rope_parameters": ROPE},
    "biases, one KV head": {"attention_bias": True, "num_key_value_heads": 1, "sliding_window": 1},
}
(TOKENS,) = make_prompts(60)


@pytest.mark.parametrize("model", MODELS)
def test_it_equals_transformers(tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **GEMMA3 | MODELS[model])
    for make_kernels in BACK_ENDS.values():
        runner = make_runner(folder, make_kernels)
        assert len(runner.kv_spec.groups) > 1
        assert_matches_transformers(runner, folder, 1e-4)


def test_adapters_equal_peft(tmp_path):
    folder = tiny_checkpoint(tmp_path / "base", **GEMMA3)
    assert_mixed_batches_match_peft(make_runner(folder, BACK_ENDS["portable"]), folder, tmp_path, 1e-4)


def test_the_config_as_transformers_4_saved_it(tmp_path):
    folder = tiny_checkpoint(tmp_path, **GEMMA3)
    old = {"rope_theta": 3e4, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(folder / "config.json", remove=["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    torch.testing.assert_close(logprobs(load(folder), TOKENS), reference_logprobs(folder, TOKENS), atol=1e-4, rtol=0)


def test_the_text_model_of_a_multimodal_checkpoint(tmp_path):
    folder = tiny_checkpoint(tmp_path, **GEMMA3 | {"tie_word_embeddings": True})
    expected, text = reference_logprobs(folder, TOKENS), AutoConfig.from_pretrained(folder).to_dict()
    tensors = {f"language_model.{name}": it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    tensors["vision_tower.vision_model.encoder.layers.0.mlp.fc1.bias"] = torch.ones(3)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    wrapper = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    edit_json(folder / "config.json", remove=["hidden_size", "num_hidden_layers"], **wrapper)
    torch.testing.assert_close(logprobs(load(folder), TOKENS), expected, atol=1e-4, rtol=0)


def test_absent_keys_mean_what_they_do_in_transformers():
    assert described({"model_type": "gemma3_text"}) == described(AutoConfig.for_model("gemma3_text").to_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": True},
        {"attn_logit_softcapping": 50.0},
        {"hidden_activation": "relu"},
        {"rope_parameters": {"rope_theta": 5.0}},
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(change):
    with pytest.raises(BatonError, match=next(iter(change))):
        build_model({"model_type": "gemma3_text"} | change)


def test_a_multimodal_classifier_is_not_taken_for_a_language_model():
    with pytest.raises(BatonError, match="Gemma3ForSequenceClassification"):
        build_model({"model_type": "gemma3", "architectures": ["Gemma3ForSequenceClassification"]})
