"""LoRA against peft, and what is refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.engine.lora.peft import lora_targets, read_adapter
from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.torch_backend import TorchKernels
from baton.models.registry import build_model
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.support.checkpoints import MOE_MODELS, tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.lora import Lora, assert_mixed_batches_match_peft
from tests.support.quantised import fp8_checkpoint
from tests.support.steps import make_runner

Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"), attention_bias=True, mlp_bias=True, intermediate_size=204)


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return Lora(base, tmp_path_factory.mktemp("adapter"), 0).folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def read(folder, base, names=()):
    return read_adapter(folder, lora_targets(build_model(read_checkpoint(base).config)), torch.float32, names)


@pytest.mark.parametrize("level", ["torch", *available_levels()])
def test_mixed_batches_equal_peft(base, tmp_path, level):
    kernels = (
        TorchKernels(torch.device("cpu"), torch.float32) if level == "torch" else NativeKernels(torch.float32, level)
    )
    assert_mixed_batches_match_peft(make_runner(base, lambda *_: kernels), base, tmp_path, 1e-4)


def test_adapters_go_on_fp8_weights(tmp_path):
    stored, dequantised = fp8_checkpoint(tmp_path, "qwen block", num_hidden_layers=3)
    assert_mixed_batches_match_peft(
        make_runner(stored, lambda dtype, _: NativeKernels(dtype)), dequantised, tmp_path, 1e-4
    )


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("r", "four"),
    ],
)
def test_a_feature_of_peft_is_refused_by_name(base, folder, field, value):
    edit_json(folder / "adapter_config.json", **{field: value})
    with pytest.raises(BatonError, match=rf"adapter_config\.json: .*\b{field}\b"):
        read(folder, base)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({Q + "A.weight": torch.ones(4, 127)}, r"q_proj has \[4, 127\] and \[256, 4\], but .* \[4, 128\]"),
        ({Q + "B.weight": None}, r"q_proj has \[4, 128\] and nothing"),
        ({Q + "A.weight": torch.full((4, 128), torch.nan)}, "not finite"),
        ({Q + "A.weight": torch.ones(4, 128, dtype=torch.int8)}, "must be floats"),
        ({Q.replace("0", "3") + "A.weight": torch.ones(4, 128)}, r"layers\.3\.self_attn"),
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 128)}, "lm_head"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(base, folder, edit, named):
    tensors = load_file(path := folder / "adapter_model.safetensors") | edit
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "new")
    (folder / "new").replace(path)
    with pytest.raises(BatonError, match=named):
        read(folder, base)


def test_a_file_that_is_cut_off_missing_or_pickled_is_named(base, folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(BatonError, match="cut off"):
        read(folder, base)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(BatonError, match=r"does not read .*\.bin"):
        read(folder, base)
    with pytest.raises(BatonError, match=r"Cannot read .*adapter_config\.json"):
        read(folder / "absent", base)


def test_an_adapter_on_experts_is_refused(tmp_path, base):
    moe_checkpoint = tiny_checkpoint(tmp_path / "mixture", **MOE_MODELS["qwen3_moe"])
    assert read(Lora(moe_checkpoint, tmp_path / "attention", 0).folder, moe_checkpoint).ranks
    with pytest.raises(BatonError, match="or experts"):
        read(Lora(base, tmp_path / "feed-forward", 5).folder, moe_checkpoint)


@pytest.mark.parametrize(
    ("stated", "fits"),
    [
        ("meta-llama/Llama-3.3-70B-Instruct", True),
        ("unsloth/Meta-Llama-3.3-70B-Instruct-bnb-4bit", True),
        ("/data/checkpoints/base", True),
        (None, True),
        ("meta-llama/Llama-3.1-70B-Instruct", False),
        ("meta-llama/Llama-3.3-70B", False),
    ],
)
def test_a_wrong_base_model_is_refused(base, folder, stated, fits):
    edit_json(folder / "adapter_config.json", base_model_name_or_path=stated)
    if fits:
        assert read(folder, base, ["RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic"]).ranks
    else:
        with pytest.raises(BatonError, match=f"base_model_name_or_path is '{stated}'"):
            read(folder, base, ["RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic"])


def test_the_digest_follows_what_changes_the_answer(base, saved, folder):
    config = folder / "adapter_config.json"
    edit_json(config, lora_dropout=0.5)
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read(folder, base).digest == read(saved, base).digest
    shutil.copy(saved / config.name, config)
    edit_json(config, lora_alpha=9)
    assert read(folder, base).digest != read(saved, base).digest
