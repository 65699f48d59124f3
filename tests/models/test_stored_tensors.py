"""The tensors that a checkpoint means are the ones that are used, however it names and shards them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.plan import StepPlan
from baton.protocol.job import SamplingParams
from baton.store.weights.checkpoint import read_checkpoint
from baton.store.weights.pushed import ModelPusher
from baton.utils.errors import BatonError
from tests.models.test_startup import UP, start
from tests.support.checkpoints import reference_logprobs, tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.steps import whole_segment

PROMPT = list(range(10, 30))
SCALES = tuple((0.25 * (1 + layer), 0.125 * (1 + layer)) for layer in range(3))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def rewrite(folder, added, rename=str):
    tensors = load_file(path := folder / "model.safetensors") | added
    save_file({rename(name): each.clone() for name, each in tensors.items()}, folder / "edited")
    (folder / "edited").replace(path)


def scale_tensors(prefix, keys="k_scale", values="v_scale"):
    return {
        f"{prefix}layers.{layer}.self_attn.{name}": torch.tensor(scale)
        for layer, pair in enumerate(SCALES)
        for name, scale in zip((keys, values), pair, strict=True)
    }


def test_a_stale_copy_in_another_shard_is_neither_served_nor_pushed(original, folder, redis):
    tensors = load_file(original / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({UP: tensors[UP]}, folder / "1.safetensors")
    save_file(tensors | {UP: -tensors[UP]}, folder / "2.safetensors")
    places = dict.fromkeys(tensors, "2.safetensors") | {UP: "1.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    ModelPusher(url := f"{redis.url}/tiny").run(read_checkpoint(folder), lambda _: None, lambda _: None)

    expected = reference_logprobs(original, PROMPT)[-1].max().item()
    for source in (folder, url):
        card, runner = start(source)
        plan = StepPlan([whole_segment(0, 0, PROMPT, [0, 1], SamplingParams(temperature=0), top_logprobs=0)])
        assert runner.launch(plan)().logprobs[0][0].logprob == pytest.approx(expected, abs=1e-4)
        assert card.fingerprint == read_checkpoint(folder).fingerprint()


@pytest.mark.parametrize(
    "names",
    [
        ("k_scale", "v_scale"),
        ("attn.k_scale", "attn.v_scale"),
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
    ],
)
@pytest.mark.parametrize("prefix", ["model.", ""])
def test_kv_scales_are_used_under_each_of_their_names(folder, prefix, names):
    rewrite(folder, scale_tensors("model.", *names), lambda name: name.replace("model.", prefix))
    assert start(folder, kv_dtype="fp8")[1].kv_spec.scales == SCALES


def test_one_scale_for_keys_and_values_is_used_for_both(folder):
    rewrite(folder, scale_tensors("model.", "kv_scale", "kv_scale"))
    assert start(folder, kv_dtype="fp8")[1].kv_spec.scales == tuple((last, last) for _, last in SCALES)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_a_vision_models_kv_scales_are_used(vision_model, tmp_path, family):
    copy = shutil.copytree(vision_model(family), tmp_path / "copy")
    (embedding,) = (name for name in read_checkpoint(copy).tensors if name.endswith("embed_tokens.weight"))
    rewrite(copy, scale_tensors(embedding.removesuffix("embed_tokens.weight")))
    assert start(copy, kv_dtype="fp8")[1].kv_spec.scales == SCALES


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight", "lm_head.bias"]
)
def test_a_tensor_that_would_be_left_out_of_the_arithmetic_is_refused(folder, name):
    rewrite(folder, {name: torch.ones(64)})
    with pytest.raises(BatonError, match=f"has the tensor {name}, which"):
        start(folder)


def test_buffers_spare_scales_and_other_heads_are_passed_over(folder):
    names = "self_attn.rotary_emb.inv_freq", "mlp.up_proj.input_scale", "mlp.up_proj.weight_zero_point"
    spare = [*(f"model.layers.0.{name}" for name in names), "model.layers.3.eh_proj.weight", "v_head.summary.weight"]
    rewrite(folder, {name: torch.ones(1) for name in spare})
    assert start(folder)[0].tasks == ("generate", "embed")


@pytest.mark.parametrize("name", ["Qwen2ForRewardModel", "LlamaBiModel", "LlamaBidirectionalModel"])
def test_a_class_that_computes_something_else_is_refused(folder, name):
    edit_json(folder / "config.json", architectures=[name])
    with pytest.raises(BatonError, match=f"The architecture {name} .* is not supported"):
        start(folder)
