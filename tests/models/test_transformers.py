"""The transformers fallback, in one process."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

from baton.config.settings import WorkerSettings
from baton.engine import loader
from baton.engine.lora.peft import lora_targets, read_adapter
from baton.kernels.torch_backend import TorchKernels, TorchLinear
from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.models.transformers.weights import KernelWeight
from baton.protocol.block_hash import root_hash
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.models import model_type_sweep as sweep
from tests.store.weights.test_pushed import push
from tests.support.checkpoints import tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.model_types import assert_runner_matches, random_checkpoint, start, tiny_config
from tests.support.steps import Hooks, assert_scores_match_transformers, generate

C_FC = "transformer.h.1.mlp.c_fc.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture
def gpt2(original, tmp_path):
    return shutil.copytree(original, tmp_path / "gpt2")


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("model_type", "changes", "windows"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [0] * 4),
        ("gemma2", {}, [6, 0, 6, 0]),  # soft caps in attention and after the head, and a scaled embedding
        ("gpt_oss", {}, [6, 0, 6, 0]),  # sinks, and transposed experts
        ("phimoe", {}, [6] * 4),  # a window that only the mask has
        ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.2}, [0] * 4),
        ("deepseek_v2", {}, [0] * 4),  # values that are narrower than keys
    ],
)
def test_it_equals_transformers(tmp_path, model_type, changes, windows):
    runner = start(folder := random_checkpoint(tmp_path, model_type, **changes))
    assert [layer.params.window for layer in runner.model.attention_layers()] == windows
    assert_runner_matches(runner, folder)


def test_scores_choices_and_draft_tokens(gpt2):
    assert_scores_match_transformers(start(gpt2), gpt2, 2e-4, drafts=3)


def test_each_layer_is_announced_for_the_handover(gpt2):
    assert_runner_matches(runner := start(gpt2), gpt2, hooks=(hooks := Hooks(runner)))
    assert hooks.calls[:8] == [(moment, layer) for layer in range(4) for moment in ("before", "after")]


@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2"])
def test_bfloat16_passes_the_self_test_and_stays_close(tmp_path, monkeypatch, model_type, activations):
    if activations == torch.bfloat16:  # as on a GPU
        monkeypatch.setattr(loader, "choose_kernels", lambda *_: TorchKernels(torch.device("cpu"), activations))
    runner = start(folder := random_checkpoint(tmp_path, model_type, dtype=torch.bfloat16))
    assert runner.pool.dtype == torch.bfloat16
    assert_runner_matches(runner, folder, 0.15)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss", "olmoe"])
def test_matrices_stay_in_their_kernels(tmp_path, monkeypatch, model_type):
    runner = start(folder := random_checkpoint(tmp_path, model_type))
    monkeypatch.setattr(KernelWeight, "dense", lambda _: pytest.fail("A weight was copied out of its kernel"))
    assert_runner_matches(runner, folder)


def test_any_other_use_of_a_weight_sees_its_values():
    matrix = torch.randn(3, 5)
    weight = KernelWeight(TorchLinear(matrix, None), matrix.T.shape, True, matrix)
    assert (weight * 2).equal(matrix.T * 2) and weight[1:3].equal(matrix.T[1:3])


def test_weights_are_read_by_their_names_in_the_checkpoint(gpt2):
    edit_tensors(gpt2, lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()})
    readers, stored = start(gpt2).model.readers, load_file(gpt2 / "model.safetensors")
    assert readers.keys() == stored.keys()
    for name, (shape, read) in readers.items():
        assert shape == stored[name].shape and read(2).equal(stored[name][:2])


@pytest.mark.parametrize("factor", [1, -1])
def test_a_tied_head_that_is_also_stored(gpt2, factor):
    edit_tensors(gpt2, lambda tensors: tensors | {"lm_head.weight": factor * tensors["transformer.wte.weight"]})
    assert_runner_matches(start(gpt2), gpt2)


def test_weights_come_from_redis(gpt2, redis):
    push(gpt2, url := f"{redis.url}/gpt2")
    assert_runner_matches(start(url), gpt2)


def test_it_keeps_no_view_of_the_checkpoint(gpt2, original):
    runner, size = start(gpt2), (gpt2 / "model.safetensors").stat().st_size
    with (gpt2 / "model.safetensors").open("r+b") as file:
        file.write(bytes(size))
    assert_runner_matches(runner, original)


def test_only_the_same_model_can_succeed_it(gpt2, tmp_path):
    first = loader.ModelLoader(WorkerSettings(model=str(gpt2)), read_checkpoint(gpt2))
    first.check_successor(read_checkpoint(random_checkpoint(tmp_path / "next", "gpt2", seed=1)))
    with pytest.raises(BatonError, match="another model: activation_function is relu there"):
        first.check_successor(read_checkpoint(gpt2, {"activation_function": "relu"}))


def test_the_two_implementations_of_a_model_share_no_kv(tmp_path, caplog):
    folder = tiny_checkpoint(tmp_path)
    with caplog.at_level(logging.INFO, loader.__name__):
        native, fallback = (start(folder, implementation=each).kv_spec for each in ("auto", "transformers"))
    assert (native.implementation, fallback.implementation) == ("native", f"transformers {transformers.__version__}")
    assert "implementation native" in caplog.text and "implementation transformers" in caplog.text
    assert root_hash("weights", native) != root_hash("weights", fallback)


@pytest.mark.parametrize(
    "lacked", [{"hidden_act": "gelu"}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}]
)
def test_a_feature_that_the_native_model_lacks_falls_back(tmp_path, lacked):
    runner = start(folder := random_checkpoint(tmp_path, "llama", **lacked), implementation="auto")
    assert runner.kv_spec.implementation.startswith("transformers")
    assert_runner_matches(runner, folder)


def test_a_broken_config_keeps_its_native_error():
    with pytest.raises(BatonError, match=r"^config.json: num_key_value_heads \(5\) must divide"):
        build_model({"model_type": "llama", "num_key_value_heads": 5}, implementation="auto")


def test_native_refuses_what_would_fall_back(gpt2):
    with pytest.raises(BatonError, match=r"GPT2LMHeadModel .* is not supported natively"):
        start(gpt2, implementation="native")


def test_the_context_ends_where_longrope_would_switch(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    folder = random_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    runner = start(folder)
    assert runner.model.context_tokens == 64
    assert_runner_matches(runner, folder)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("gpt2", {"model_type": "mine", "auto_map": {"AutoConfig": "code.Mine"}}, "runs no remote code"),
        ("gpt2", {"model_type": "vit"}, "not a causal language model"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "only GPT2LMHeadModel"),
        ("gpt2", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gpt2", {"n_head": 7}, "ValueError"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("minimax", {}, "layers of type linear_attention"),
        ("llama4_text", {"attn_temperature_tuning": False}, "layers of type chunked_attention"),
        ("gemma2", {"is_causal": False}, "not causal"),
        ("doge", {}, "its own attention mask"),
        ("gpt_neo", {"num_layers": 2, "attention_types": [[["global"], 2]]}, "does not use the attention interface"),
        ("gemma4_text", {}, "differ in their attention heads"),
    ],
)
def test_what_does_not_fit_is_refused_by_name_from_its_config(model_type, changes, reason):
    base = {"model_type": model_type} if model_type == "gpt_neo" else tiny_config(model_type).to_dict()
    config = base | changes
    with pytest.raises(BatonError, match=rf"model_type '{config['model_type']}'\) cannot run .*{reason}.*natively"):
        build_model(config, implementation="auto")


def test_adapters_are_refused(gpt2):
    with pytest.raises(BatonError, match="LoRA adapters need a native implementation"):
        read_adapter(gpt2, lora_targets(start(gpt2).model), torch.float32, [])


def test_tensor_parallelism_is_refused():
    with pytest.raises(BatonError, match="tensorParallel"):
        build_model({"model_type": "gpt2"}, TensorParallelGroup(0, 2), "auto")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {name: each for name, each in tensors.items() if name != C_FC}, f"lacks the tensor {C_FC}"),
        (lambda tensors: tensors | {"lm_head.bias": torch.ones(259)}, "has the tensor lm_head.bias"),
        (lambda tensors: tensors | {C_FC: torch.ones(64, 7)}, rf"{C_FC} has shape \[64, 7\]"),
        (lambda tensors: tensors | {C_FC: tensors[C_FC].to(torch.int8)}, f"{C_FC} is stored as I8"),
    ],
)
def test_a_broken_checkpoint_is_refused_before_a_weight_is_read(gpt2, monkeypatch, change, message):
    monkeypatch.setattr("baton.models.transformers.weights.read_tensor", lambda _: pytest.fail("A weight was read"))
    edit_tensors(gpt2, change)
    with pytest.raises(BatonError, match=message):
        start(gpt2)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + 0.1 * x.roll(1, dims=1),  # as a convolution or an n-gram would
        lambda x: x * (1 + 0.05 * torch.arange(x.shape[1]))[:, None],  # the row for the position
        lambda x: x * torch.nan,
    ],
)
def test_the_self_test_refuses_what_looks_across_the_row(gpt2, monkeypatch, mix):
    monkeypatch.setattr(GPT2MLP, "forward", lambda self, x, forward=GPT2MLP.forward: forward(self, mix(x)))
    with pytest.raises(BatonError, match=r"GPT2LMHeadModel .* self-test"):
        start(gpt2)


def test_the_self_test_refuses_a_rope_that_follows_the_longest_sequence(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.models.transformers.model.context_limit", lambda _: 2048)
    rope = {"rope_type": "dynamic", "factor": 4.0}
    with pytest.raises(BatonError, match="self-test"):
        start(random_checkpoint(tmp_path, "olmo", rope_parameters=rope))


def test_config_json_cannot_name_code_to_run(gpt2):
    named = {"attn_implementation": "nobody/kernel", "_attn_implementation": "nobody/kernel"}
    edit_json(gpt2 / "config.json", auto_map={"AutoModelForCausalLM": "code.Mine"}, **named)
    (gpt2 / "code.py").write_text("raise SystemExit")
    assert start(gpt2).model.vocab_size == 259


@pytest.mark.slow
def test_a_native_worker_never_imports_transformers(tmp_path):
    settings = {"model": str(tiny_checkpoint(tmp_path)), "kv_cache_tokens": 256, "threads": 1}
    program = f"""
import sys, baton.worker.core.main, baton.worker.core.startup, baton.worker.frontend.server
from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader, open_model
settings = WorkerSettings(**{json.dumps(settings)})
ModelLoader(settings, open_model(settings)).start()
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_a_trained_model_in_bfloat16_answers_as_the_native_one_does(smollm):
    """Thirty trained layers amplify rounding, which the self-test must not take for a mismatch."""
    prompts = [Tokenizer.from_file(str(smollm / "tokenizer.json")).encode("1, 2, 3, 4, 5, 6,").ids]
    native, fallback = (generate(start(smollm, implementation=it), prompts, [9]) for it in ("native", "transformers"))
    assert native == fallback


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_model_type_equals_transformers_or_is_refused_as_the_manual_says(tmp_path):
    refusals = {each: sweep.refusal_of(each, tmp_path / each) for each in sweep.DECODER_TYPES}
    assert list(refusals.values()).count(None) > 60
    page = sweep.PAGE.read_text()
    if f" of transformers {transformers.__version__} " in page:  # Each release has other model types.
        assert page.endswith(sweep.lists(refusals)), "Run python -m tests.models.model_type_sweep"
