"""DeepSeek V3 against transformers."""

import math
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

from baton.models.decoder import DecoderModel
from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.models.test_llama import edit_weights
from tests.support.checkpoints import DEEPSEEK_V3, tiny_checkpoint
from tests.support.decoding import described, load
from tests.support.quantised import fp8_checkpoint
from tests.support.steps import BACK_ENDS, assert_matches_transformers, generate, make_prompts, make_runner

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "mscale": 1, "mscale_all_dim": 1}
MODELS = {
    "plain": {},
    "yarn, as released": {"rope_parameters": YARN},
    "full-rank queries, halves, biases": {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    "one group, raw weights": {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rms_norm_eps": 1e-2},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("deepseek"), **DEEPSEEK_V3)


@pytest.mark.parametrize("model", MODELS)
def test_it_equals_transformers(tmp_path, model):
    folder = tiny_checkpoint(tmp_path, **DEEPSEEK_V3 | MODELS[model])
    for make_kernels in BACK_ENDS.values():
        assert_matches_transformers(make_runner(folder, make_kernels), folder, 1e-4)


def test_block_scaled_fp8_equals_its_dequantised_checkpoint(tmp_path):
    stored, dequantised = fp8_checkpoint(tmp_path, "qwen block", **DEEPSEEK_V3)
    for make_kernels in BACK_ENDS.values():
        assert_matches_transformers(make_runner(stored, make_kernels), dequantised, 1e-4)


def test_a_token_caches_one_latent_and_one_rotated_key(folder):
    runner = make_runner(folder, BACK_ENDS["torch"], page_size=4)
    assert runner.pool[:, 0].numel() == 4 * 3 * (32 + 16)
    released = build_model({"model_type": "deepseek_v3"}).kv_cache_spec(1, "bfloat16")
    assert released.page_bytes == 61 * (512 + 64) * 2


def test_decode_steps_are_replayed_around_its_unfused_layers(folder):
    runner = make_runner(folder, BACK_ENDS["portable"])
    with mock.patch.object(DecoderModel, "__call__", autospec=True, side_effect=DecoderModel.__call__) as forward:
        (answer,) = generate(runner, make_prompts(5), [20])
    assert forward.call_count == 2  # the prompt, and one recording
    assert [answer] == generate(make_runner(folder, BACK_ENDS["torch"]), make_prompts(5), [20])


def test_the_layer_for_multi_token_prediction_is_skipped(tmp_path):
    folder, name = tiny_checkpoint(tmp_path, **DEEPSEEK_V3), "model.layers.3.eh_proj.weight"
    edit_weights(folder, lambda tensors: tensors | {name: torch.ones(128, 256)})
    assert name not in load(folder).readers


def test_the_released_config_declares_the_released_number_of_parameters():
    rope = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
    routing = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    model = build_model({"model_type": "deepseek_v3", "rope_scaling": rope} | routing)
    assert sum(map(math.prod, model.checkpoint_shapes().values())) == 671_026_419_200
    assert model.context_tokens == 163_840


def test_absent_keys_mean_what_they_do_in_transformers():
    small = {"model_type": "deepseek_v3", "num_hidden_layers": 4}
    assert described(small) == described(AutoConfig.for_model(**small).to_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"n_group": 3},
        {"topk_group": 9},
        {"qk_rope_head_dim": 3},
        {"hidden_act": "gelu"},
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"moe_layer_freq": 2},
        {"index_topk": 2048},
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(change):
    with pytest.raises(BatonError, match=next(iter(change))):
        build_model({"model_type": "deepseek_v3"} | change)
