"""Our decoder against transformers."""

import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.torch_backend import TorchAttention
from baton.models.decoder import EMBEDDING, HEAD
from benchmarks.harness.compression import bfloat16_share
from tests.support.checkpoints import reference_logprobs, reference_model, reference_tokens, tiny_checkpoint
from tests.support.decoding import Sequence, described, load, logprobs
from tests.support.folders import edit_json

TOKENS = random.Random(0).choices(range(259), k=70)
TRAINED = {"factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 8.0, **TRAINED}
YARN = {"rope_type": "yarn", **TRAINED}
WINDOW = {"use_sliding_window": True, "sliding_window": 13}
SLIDING, FULL = "sliding_attention", "full_attention"

MODELS = {
    "llama 1": ("llama", {"num_key_value_heads": 4, "head_dim": 32}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "tie_word_embeddings": True}),
    "mistral, window": ("mistral", {"sliding_window": 13}),
    "mistral, none": ("mistral", {"sliding_window": None, "head_dim": 128}),
    "qwen2": ("qwen2", {"sliding_window": 13, "max_window_layers": 0}),
    "qwen2, windows": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen2, tuned yarn": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1}),
    "qwen3, windows, bias": ("qwen3", WINDOW | {"layer_types": [SLIDING, FULL, SLIDING], "attention_bias": True}),
    "qwen3, yarn factor": ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "qwen3, yarn mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
}


def assert_matches(model, folder):
    torch.testing.assert_close(logprobs(model, TOKENS), reference_logprobs(folder, TOKENS), atol=1e-4, rtol=0)


def edit_weights(folder, edit):
    tensors = edit(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Threads that wait for each other are many times slower on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    architecture, config = MODELS[request.param]
    return tiny_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **config)


@pytest.mark.parametrize("level", ["plain", *available_levels()])
def test_prefill_then_decode_matches(folder, level):
    assert_matches(load(folder, None if level == "plain" else NativeKernels(torch.float32, level)), folder)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("stated", [{}, {"num_attention_heads": 64, "use_sliding_window": True}])
def test_absent_keys_mean_what_they_do_in_transformers(family, stated):
    spelled_out = AutoConfig.for_model(family, **stated).to_dict()
    assert described({"model_type": family} | stated) == described(spelled_out)


@pytest.mark.parametrize(
    "rotary",
    [
        {},
        {"rope_theta": 777, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 777.0}},
        {"rope_theta": 5.0, "rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
        {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_theta": 777.0, "rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 256},
    ],
)
def test_each_spelling_of_the_rotary_settings(llama, tmp_path, rotary):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", remove=["rope_parameters"], **rotary)
    assert_matches(load(tmp_path), tmp_path)


def test_a_mistral_with_layer_types(tmp_path):
    tiny_checkpoint(tmp_path, "mistral", sliding_window=13)
    edit_json(tmp_path / "config.json", layer_types=[FULL, SLIDING, FULL])
    assert_matches(load(tmp_path), tmp_path)


def test_shards(llama, tmp_path):
    shutil.copy(llama / "tokenizer.json", tmp_path)
    reference_model(llama).save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_matches(load(tmp_path), llama)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_weights_load_as_float32(tmp_path, dtype):
    assert_matches(load(tiny_checkpoint(tmp_path, dtype=dtype)), tmp_path)


@pytest.mark.parametrize(
    ("edit", "tied"),
    [
        pytest.param(lambda saved: saved, True, id="embedding only"),
        pytest.param(lambda saved: {HEAD: saved.pop(EMBEDDING)} | saved, True, id="head only"),
        pytest.param(lambda saved: saved | {HEAD: saved[EMBEDDING]}, True, id="both"),
        pytest.param(lambda saved: saved | {HEAD: -saved[EMBEDDING]}, False, id="both, but unlike"),
        pytest.param(lambda saved: {name[6:]: it for name, it in saved.items()}, True, id="no prefix"),
        pytest.param(lambda saved: saved | {"model.rotary_emb.inv_freq": torch.ones(32)}, True, id="a spare buffer"),
    ],
)
def test_each_way_to_save_tied_weights(tmp_path, edit, tied):
    edit_weights(tiny_checkpoint(tmp_path, tie_word_embeddings=True), edit)
    model = load(tmp_path)
    assert (model.lm_head.kernel is model.embed_tokens.kernel) == tied
    assert_matches(model, tmp_path)


def test_wanted_rows_get_the_logits_they_would_among_all(llama):
    model = load(llama)
    torch.testing.assert_close(Sequence(model).extend(TOKENS, [69, 3]), Sequence(model).extend(TOKENS)[[69, 3]])


def test_with_no_wanted_row_the_step_ends_at_the_last_write(llama, monkeypatch):
    model = load(llama)
    whole, cut = Sequence(model), Sequence(model)
    whole.extend(TOKENS)
    attend, events = TorchAttention.attend, []
    monkeypatch.setattr(TorchAttention, "attend", lambda *arguments: events.append("attend") or attend(*arguments))

    def note(moment):
        return lambda layer: events.append((moment, layer, int(cut.pool.isfinite().flatten(1).any(1).sum())))

    assert cut.extend(TOKENS, [], before_layer=note("before"), after_layer=note("after")).shape == (0, 259)
    assert events == [
        *(("before", 0, 0), ("after", 0, 1), "attend"),
        *(("before", 1, 1), ("after", 1, 2), "attend"),
        *(("before", 2, 2), ("after", 2, 3)),
    ]
    torch.testing.assert_close(cut.pool, whole.pool, atol=0, rtol=0, equal_nan=True)


def test_a_tiny_checkpoint_can_show_a_fault_anywhere_in_the_context(llama):
    answer = reference_tokens(llama, TOKENS, 24)
    assert len(set(answer)) > 12
    assert reference_tokens(llama, [TOKENS[0] + 1, *TOKENS[1:]], 24) != answer


@pytest.fixture(scope="module")
def passage(smollm):
    text = (
        "A relay race is won or lost where the baton changes hands. The incoming runner holds her speed, while the "
        "outgoing one starts early and never looks back. They have thirty metres in which to meet. In 1988 a team "
        "that was favoured to win ran out of that zone, and was sent home before the final. Coaches therefore spend "
        "more hours on the exchange than on the sprint itself, marking the track with tape and counting each stride."
    )
    tokens = Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(text).ids
    return tokens, reference_logprobs(smollm, tokens), reference_logprobs(smollm, tokens, "bfloat16")


def test_the_real_model_in_float32(smollm, passage):
    tokens, exact, _ = passage
    model = load(smollm, NativeKernels(torch.float32, available_levels()[0]))
    torch.testing.assert_close(logprobs(model, tokens), exact, atol=1e-3, rtol=0)


@pytest.mark.parametrize("level", available_levels())
def test_bf16_errs_at_most_twice_as_much_as_transformers(smollm, passage, level):
    tokens, exact, theirs = passage
    ours = logprobs(load(smollm, NativeKernels(torch.bfloat16, level), torch.bfloat16), tokens, torch.bfloat16)
    following = range(len(tokens) - 1), tokens[1:]
    for where in (following, ...):
        assert (ours - exact)[where].abs().mean() <= 2 * (theirs - exact)[where].abs().mean()


PEAK_WHILE_LOADING = """
import sys, psutil, torch
from pathlib import Path
from baton.kernels.cpu.backend import NativeKernels, available_levels
from tests.support.decoding import load
torch.set_num_threads(1)
kernels = NativeKernels(torch.bfloat16, available_levels()[0])
before = psutil.Process().memory_info().rss
model = load(Path(sys.argv[1]), kernels, torch.bfloat16)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(int(peak.split()[1]) * 1024 - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_loading_never_holds_a_second_copy_of_the_weights(smollm, pytestconfig):
    script = [sys.executable, "-c", PEAK_WHILE_LOADING, smollm]
    growth = int(subprocess.check_output(script, cwd=pytestconfig.rootpath))
    stored = bfloat16_share() * (smollm / "model.safetensors").stat().st_size
    assert 0.9 < growth / stored < 1.25
