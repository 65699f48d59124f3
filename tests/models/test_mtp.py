"""Heads for multi-token prediction, without an engine: their weights and their forward pass."""

import weakref
from dataclasses import replace

import pytest
import torch

from baton.engine.executor.kv_pool import KVPool
from baton.engine.plan import SequenceSegment
from baton.models.registry import build_model
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import FAMILIES
from tests.support.folders import edit_json
from tests.support.mtp import MTP_MODELS, ReferenceHead, mtp_checkpoint, read_tensors, without_head, write_tensors
from tests.support.steps import BACK_ENDS, make_prompts, one_thread  # noqa: F401

pytestmark = pytest.mark.slow

NATIVE = list(BACK_ENDS)[1]


def find_head(folder, quantization=None):
    checkpoint = replace(read_checkpoint(folder), quantization=quantization)
    return (model := build_model(checkpoint.config)).mtp_head(checkpoint), model, checkpoint


@torch.inference_mode()
def assert_matches_reference(folder, back_end, reference=None, quantization=None, tolerance=2e-4):
    """A pass that only writes KV, one that gives some of its rows, and one of a single row."""
    head, model, checkpoint = find_head(folder, quantization)
    kernels = BACK_ENDS[back_end](torch.float32, None)
    for each in model, head:
        each.load_weights(checkpoint, kernels, torch.float32, 64)
    pool, (tokens,) = KVPool(head, head.kv_cache_spec(4, "float32"), 8, 0, 16), make_prompts(14)
    tokens, states = torch.tensor(tokens), torch.randn(14, head.hidden_size, generator=torch.Generator().manual_seed(0))
    logits, expected = ReferenceHead(reference or folder)(tokens, states)
    for start, end, rows in (0, 6, []), (6, 13, [0, 6]), (13, 14, [0]):
        batch = pool.forward_batch([SequenceSegment(0, start, [0] * (end - start), [[5, 2, 7, 1][: -(-end // 4)]])])
        batch.output_rows = rows = torch.tensor(rows, dtype=torch.int64)
        actual = head(head.inputs(tokens[start:end], states[start:end]), batch)
        torch.testing.assert_close(actual, expected[start + rows], atol=tolerance, rtol=0)
    torch.testing.assert_close(head.lm_head(actual), logits[-1:], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", MTP_MODELS)
def test_a_head_matches_plain_torch(tmp_path, name):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS[name])
    for back_end in "torch", NATIVE:
        assert_matches_reference(folder, back_end)


@pytest.mark.parametrize("name", ["deepseek v3", "qwen3.5"])
def test_a_head_in_fp8_matches_its_dequantized_weights(tmp_path, name):
    stored, plain = (mtp_checkpoint(tmp_path / each, **MTP_MODELS[name]) for each in ("fp8", "plain"))
    tensors, widened = read_tensors(stored), read_tensors(plain)
    for key in [key for key in tensors if key.endswith("proj.weight") and "eh_proj" not in key]:
        scale, blocks = tensors[key].abs().max() / 448, [-(-size // 128) for size in tensors[key].shape]
        tensors[key], tensors[f"{key}_scale_inv"] = (tensors[key] / scale).to(torch.float8_e4m3fn), scale.expand(blocks)
        widened[key] = tensors[key].float() * scale
    write_tensors(stored, {key: each.contiguous() for key, each in tensors.items()})
    edit_json(stored / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_matches_reference(stored, NATIVE, write_tensors(plain, widened))


def test_a_head_is_quantized_as_it_loads_but_for_its_projection(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["qwen3.5"])
    head, _, checkpoint = find_head(folder, "int8")
    formats = {name: each.name for name, each in head.find_weights(checkpoint).formats.items()}
    assert formats.pop("mtp.fc") == "" and all(each.startswith("int8") for each in formats.values())
    assert_matches_reference(folder, NATIVE, quantization="int8", tolerance=0.15)


@pytest.mark.parametrize("name", ["deepseek v3", "qwen3.5", "nemotron 3"])
def test_a_head_that_is_named_and_not_saved_is_refused_by_its_tensors(tmp_path, name):
    head, model, checkpoint = find_head(without_head(mtp_checkpoint(tmp_path, **MTP_MODELS[name])))
    model.find_weights(checkpoint)
    with pytest.raises(BatonError, match=rf"lacks the tensor {head.prefix}\."):
        head.find_weights(checkpoint)


def test_the_tensors_decide_only_if_the_config_is_silent(tmp_path):
    folder = mtp_checkpoint(tmp_path, **MTP_MODELS["qwen3-next"])
    assert find_head(folder)[0]
    edit_json(folder / "config.json", mtp_num_hidden_layers=0)
    assert not find_head(folder)[0]
    edit_json(folder / "config.json", remove=["mtp_num_hidden_layers"])
    assert not find_head(without_head(folder))[0]


def test_minimax_names_heads_that_were_not_released(tmp_path):
    assert not find_head(tiny_checkpoint(tmp_path, **FAMILIES["minimax m2"]))[0]
    edit_json(tmp_path / "config.json", use_mtp=True, num_mtp_modules=3)
    with pytest.raises(BatonError, match="has not released"):
        find_head(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("nemotron 3", {"mtp_hybrid_override_pattern": "ME"}, "pattern is 'ME'"),
        ("nemotron 3", {"mtp_layers_block_type": ["attention", "mlp"]}, r"pattern is '\*-'"),
        ("qwen3.5", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_head_of_another_kind_is_refused_by_name(tmp_path, name, changes, message):
    edit_json(mtp_checkpoint(tmp_path, **MTP_MODELS[name]) / "config.json", **changes)
    with pytest.raises(BatonError, match=message):
        find_head(tmp_path)


def test_a_head_reads_only_its_own_weights_and_the_model_does_not_keep_it(tmp_path):
    head, model, checkpoint = find_head(mtp_checkpoint(tmp_path, **MTP_MODELS["glm-4.5"]))
    own, others = (set(each.find_weights(checkpoint).tensors) for each in (head, model))
    copies = {"model.layers.3.embed_tokens.weight", "model.layers.3.shared_head.head.weight"}
    assert not own & others and set(checkpoint.tensors) - own - others == copies
    reference = weakref.ref(head)
    del head
    assert reference() is None
