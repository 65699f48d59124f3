"""Qwen3-Next, Qwen3.5 and Nemotron-H against transformers."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from baton.engine.lora.peft import read_adapter
from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.support.checkpoints import TINY, reference_logprobs, tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.lora import Lora
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import (
    BACK_ENDS,
    assert_matches_transformers,
    assert_scores_match_transformers,
    generate_with_logprobs,
    make_prompts,
    make_runner,
    one_thread,  # noqa: F401
)

NEXT, DENSE, NEMOTRON = (RECURRENT_MODELS[name] for name in ("qwen3-next", "qwen3.5", "nemotron-h"))
VARIANTS = {
    "qwen3-next with biases and a short convolution": NEXT | {"attention_bias": True, "linear_conv_kernel_dim": 2},
    "nemotron-h with biases and limits": NEMOTRON
    | {"use_bias": True, "use_conv_bias": False, "mlp_bias": True, "time_step_limit": (0.4, 1.0), "n_groups": 1},
}
BEST = BACK_ENDS[list(BACK_ENDS)[1]]


@pytest.mark.parametrize("config", (RECURRENT_MODELS | VARIANTS).values(), ids=list(RECURRENT_MODELS | VARIANTS))
def test_it_equals_transformers(tmp_path, config):
    folder = tiny_checkpoint(tmp_path, **config)
    for make_kernels in BACK_ENDS.values():
        assert_matches_transformers(make_runner(folder, make_kernels), folder, 1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
@pytest.mark.parametrize("make_kernels", [BACK_ENDS["torch"], BEST], ids=["torch", "native"])
def test_forks_drafts_and_prompt_logprobs_through_the_engine(tmp_path, name, make_kernels):
    folder = tiny_checkpoint(tmp_path, **RECURRENT_MODELS[name])
    load = assert_scores_match_transformers(make_runner(folder, make_kernels), folder, 1e-4, overlap=True, drafts=3)
    assert load.speculated_tokens_accepted > 0
    assert load.prompt_tokens_computed == 3 + 4 + 100 + (100 - 88) + 3, "the fork starts from the snapshot"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets", "saved_under"),
    [
        ("qwen3-next", "q_proj v_proj in_proj_qkvz in_proj_ba out_proj", "model."),
        ("qwen3.5", "q_proj in_proj_qkv in_proj_z in_proj_a out_proj up_proj", "model.language_model."),
        ("nemotron-h", "in_proj k_proj up_proj down_proj", "backbone."),
    ],
)
def test_an_adapter_equals_peft(tmp_path, name, targets, saved_under):
    folder = tiny_checkpoint(tmp_path / "base", **RECURRENT_MODELS[name])
    lora, (prompt,) = Lora(folder, tmp_path / "adapter", 0, r=4, target_modules=targets.split()), make_prompts(20)
    tensors = load_file(path := lora.folder / "adapter_model.safetensors")
    save_file({key.replace("model.layers", f"{saved_under}layers"): each for key, each in tensors.items()}, path)
    for make_kernels in BACK_ENDS["torch"], BEST:
        runner = make_runner(folder, make_kernels)
        adapter = read_adapter(lora.folder, runner.adapters.targets, runner.dtype, [])
        runner.adapters.find = {adapter.digest: adapter}.__getitem__
        (answer,), (actual,) = generate_with_logprobs(runner, [prompt], [4], adapters=[adapter.digest])
        torch.testing.assert_close(actual, lora.logprobs(prompt + answer[:-1])[19:], atol=1e-4, rtol=0)
        assert (actual - reference_logprobs(folder, prompt + answer[:-1])[19:]).abs().max() > 0.01


def assert_computes(folder, expected_of):
    (prompt,) = make_prompts(90)
    expected = expected_of(prompt)[-1:]
    _, (actual,) = generate_with_logprobs(make_runner(folder, BEST), [prompt], [1], chunk=90)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_qwen35_as_it_is_published_with_a_vision_tower_and_an_mtp_layer(tmp_path):
    source, folder = (tiny_checkpoint(tmp_path / name, **RECURRENT_MODELS["qwen3.5 moe"]) for name in "ab")
    tensors = {
        name.replace("model.language_model.", "model."): it
        for name, it in load_file(folder / "model.safetensors").items()
    }
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in tensors.items()}
    for layer in range(5):
        prefix = f"model.language_model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(8)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}.down_proj": down}
    unread = ["model.visual.patch_embed.proj.weight", "mtp.fc.weight", "mtp.layers.0.input_layernorm.weight"]
    save_file(tensors | {name: torch.ones(4) for name in unread}, folder / "model.safetensors")
    text = AutoConfig.from_pretrained(folder).to_dict()
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    (folder / "config.json").write_text("{}")
    wrapper = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    edit_json(folder / "config.json", **wrapper, text_config=text | {"architectures": None}, vision_config={"depth": 1})
    assert_computes(folder, lambda prompt: reference_logprobs(source, prompt))


def test_nemotron_as_it_is_published(tmp_path):
    source, folder = (tiny_checkpoint(tmp_path / name, **RECURRENT_MODELS["nemotron 3"]) for name in "ab")
    assert "backbone.embeddings.weight" in load_file(folder / "model.safetensors")
    old = {"hybrid_override_pattern": "ME*EME", "num_hidden_layers": 6, "time_step_limit": [0.0, float("inf")]}
    edit_json(folder / "config.json", remove=["layers_block_type"], **old)
    assert_computes(folder, lambda prompt: reference_logprobs(source, prompt))


@pytest.mark.parametrize(
    ("config", "ranks", "message"),
    [
        (DENSE | {"linear_num_value_heads": 6}, 1, r"linear_num_key_heads \(4\) must divide linear_num_value_heads"),
        (DENSE | {"linear_num_key_heads": 2}, 4, r"tensorParallel is 4, which does not divide linear_num_key_heads"),
        (DENSE | {"layer_types": ["linear_attention"] * 5}, 1, "must also have attention layers"),
        (DENSE | {"num_hidden_layers": 4}, 1, "layer_types has 5 entries for 4 layers"),
        (NEMOTRON | {"n_groups": 1}, 2, "does not divide the number of Mamba groups"),
        (NEMOTRON | {"hybrid_override_pattern": "M*X"}, 1, "the layer type 'X' is not supported"),
        (NEMOTRON | {"hybrid_override_pattern": "*-"}, 1, "needs a Mamba layer"),
        (NEMOTRON | {"mlp_hidden_act": "gelu"}, 1, "mlp_hidden_act"),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(config, ranks, message):
    with pytest.raises(BatonError, match=message):
        model = build_model(TINY | config | {"model_type": config["architecture"]}, TensorParallelGroup(0, ranks))
        model.kv_cache_spec(16, "float32")
