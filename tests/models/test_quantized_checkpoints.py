"""Each quantized format against the library that saves it: values, shards, memory, and what is refused."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.quantization.stacked_experts import unstack_experts
from baton.quantization.stored_tensors import read_tensor
from baton.store.weights.checkpoint import StoredTensor, read_checkpoint
from baton.store.weights.pushed import ModelPusher
from baton.store.weights.source import open_checkpoint
from baton.utils.errors import BatonError
from tests.models.test_llama import edit_weights
from tests.support.families import FAMILIES
from tests.support.folders import edit_json
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.quantised import (
    CHECKPOINTS,
    COMPRESSED,
    RECORDINGS,
    SMALL_MOE,
    assert_stays_small,
    compressed_checkpoint,
    dequantized,
    fp8_checkpoint,
    held_bytes,
    loader_for,
    quantized_checkpoint,
)
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.steps import BACK_ENDS, assert_matches_transformers, make_runner, one_thread  # noqa: F401

slow = pytest.mark.slow
TOLERANCE = 1e-4  # of a logprob, in float32
QUICK = ["gpt-oss", "modelopt-nvfp4", "packed int4", "awq", "gptq-act-order"]
LOOPED = ["mixed", "gptq-act-order", "compressed-act-order"]  # Their experts differ, or gather their inputs.
EIGHT_BITS = re.compile("int8|fp8|mistral|mixed")
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """By name, a quantized checkpoint and its dequantized twin."""
    return functools.cache(lambda name: quantized_checkpoint(tmp_path_factory.mktemp("quantized"), name))


@pytest.fixture
def edited(folders, tmp_path):
    """A copy with some tensors replaced, or removed by None."""

    def edit(name, changes):
        folder = shutil.copytree(folders(name)[0], tmp_path / "edited")
        edit_weights(folder, lambda tensors: {k: it for k, it in (tensors | changes).items() if it is not None})
        return folder

    return edit


@pytest.mark.parametrize("name", [each if each in QUICK else pytest.param(each, marks=slow) for each in CHECKPOINTS])
def test_it_equals_its_library_and_stays_small_on_every_back_end(folders, name):
    stored, plain = folders(name)
    bits = 9 if EIGHT_BITS.search(name) else 6.1 if "act-order" in name else 5.1  # with scales, and any order
    for back_end, make_kernels in BACK_ENDS.items():
        runner = make_runner(stored, make_kernels)
        assert_stays_small(runner, back_end, stored, bits, looped=name in LOOPED)
        assert_matches_transformers(runner, plain, TOLERANCE)


@pytest.mark.parametrize("name", [each if each in QUICK else pytest.param(each, marks=slow) for each in CHECKPOINTS])
def test_each_rank_holds_its_part_of_the_same_values(folders, name):
    stored, _ = folders(name)
    whole, cut = dequantized(stored), 0
    for rank in range(2):
        loader, model, weights = loader_for(stored, None, TensorParallelGroup(rank, 2))
        for matrix in (it for module in model.modules() for it in module.matrices()):
            if matrix.name in whole and matrix.shard_shape[0]:
                weight, cut = loader.weight(matrix), cut + (matrix.shard_shape != matrix.shape)
                assert weight.dequantize(torch.float32).equal(whole[matrix.name][matrix.rows, matrix.columns])
                held = held_bytes(weight.to(torch.device("cpu")))
                expected = weights.formats[matrix.name].memory_bytes(weights.tensors, matrix, torch.float32)
                assert held == (pytest.approx(expected, rel=0.3) if "act-order" in name else expected)
    assert cut >= 8


@pytest.mark.parametrize("name", ["gptq-act-order", "gptq", "awq", "mixed"])
def test_a_weight_is_read_back_dequantized_under_its_usual_name(folders, name):
    stored, plain = folders(name)
    expected = load_file(plain / "model.safetensors")
    readers = make_runner(stored, BACK_ENDS["portable"]).model.readers
    for key in (f"model.layers.0.{it}_proj.weight" for it in ("self_attn.k", "self_attn.v", "mlp.up", "mlp.down")):
        assert readers[key][0] == expected[key].shape
        torch.testing.assert_close(readers[key][1](9), expected[key][:9], atol=1e-6, rtol=0)


@slow
@pytest.mark.parametrize("family", ["phi-4-mini", "kimi k2.5", "qwen3-next", "nemotron 3"])
def test_families_that_cut_fused_matrices_or_absorb_one_take_it(tmp_path, family):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}
    stored, plain = compressed_checkpoint(
        tmp_path, {"Linear": {"weights": weights}}, **(FAMILIES | RECURRENT_MODELS)[family]
    )
    for back_end in list(BACK_ENDS)[:2]:
        assert_matches_transformers(make_runner(stored, BACK_ENDS[back_end]), plain, TOLERANCE)


@slow
@pytest.mark.parametrize("scheme", ["packed int4, asymmetric", "mixed"])
def test_it_takes_adapters(tmp_path, scheme):
    stored, plain = compressed_checkpoint(tmp_path, COMPRESSED[scheme])
    for back_end in ("torch", list(BACK_ENDS)[1]):
        assert_mixed_batches_match_peft(make_runner(stored, BACK_ENDS[back_end]), plain, tmp_path / back_end, TOLERANCE)


@pytest.mark.parametrize(
    "name", ["gpt-oss", *(pytest.param(it, marks=slow) for it in ["mistral 4", "mixed", *RECORDINGS])]
)
def test_a_pushed_copy_has_the_same_shards(folders, redis, name):
    stored, tp = folders(name)[0], TensorParallelGroup(1, 2)
    ModelPusher(url := f"{redis.url}/model").run(read_checkpoint(stored), lambda _: None, lambda _: None)
    assert open_checkpoint(url).fingerprint() == read_checkpoint(stored).fingerprint()
    (pushed, model, _), (local, _, _) = loader_for(url, None, tp), loader_for(stored, None, tp)
    for matrix in (it for module in model.modules() for it in module.matrices() if it.shard_shape[0]):
        assert pushed.weight(matrix).dequantize(torch.float32).equal(local.weight(matrix).dequantize(torch.float32))


def test_a_view_of_an_expert_fetches_only_its_own_bytes():
    stacked, spans = torch.arange(3 * 4 * 6, dtype=torch.float32).view(3, 4, 6), []

    def fetch(span):
        spans.append(span)
        return bytearray(stacked.numpy().tobytes()[span.start : span.stop])

    tensors = {"mlp.experts.down_proj": StoredTensor("", "", "F32", (3, 4, 6), fetch)}
    plain, flipped = (unstack_experts(tensors, transposed=it)["mlp.experts.1.down_proj.weight"] for it in (False, True))
    assert read_tensor(plain, slice(1, None, 2)).equal(stacked[1, 1::2])
    assert read_tensor(flipped, slice(0, None, 2)).equal(stacked[1].T[::2])
    assert spans == [range(4 * 30, 4 * 48), range(4 * 24, 4 * 48)]
    with pytest.raises(BatonError, match="has 1000000000 experts"):
        unstack_experts({"mlp.experts.down_proj": StoredTensor("", "", "F32", (10**9, 0, 0))})


def test_modelopts_kv_scales_are_used(folders):
    checkpoint = read_checkpoint(stored := folders("modelopt-nvfp4")[0])
    assert "quantization_config" not in json.loads((stored / "config.json").read_text())
    saved = load_file(stored / "model.safetensors")
    expected = [tuple(float(saved[f"model.layers.{n}.self_attn.{it}_proj.{it}_scale"]) for it in "kv") for n in (0, 1)]
    assert list(build_model(checkpoint.config).kv_scales(checkpoint)) == expected != [(1, 1)] * 2


def test_the_recordings_have_what_they_are_kept_for(folders):
    tensors = load_file(folders("gptq-act-order")[0] / "model.safetensors")
    assert not tensors[f"{DOWN}.g_idx"].equal(tensors[f"{DOWN}.g_idx"].sort().values)
    assert {each.name for each in loader_for(folders("modelopt-mixed")[0])[2].formats.values()} == {
        *("", "fp8", "int8", "mxfp4", "nvfp4")
    }
    loader, model, _ = loader_for(folders("gptq")[0])
    elements = [loader.weight(each).matrix.element for each in model.layers[0].self_attn.qkv_proj.matrices()]
    assert elements == ["int4", "int8", "int4"]


def test_a_zero_point_of_0_in_gptq_version_1_is_read_as_gptqmodel_writes_it(edited):
    zeros = torch.full((6, 8), 0x70707070, dtype=torch.int32)
    loader, model, _ = loader_for(edited("gptq-act-order", {f"{DOWN}.qzeros": zeros - 0x11111111}))
    held = loader.weight(*model.layers[0].mlp.down_proj.matrices()).sorted.matrix
    assert held.zeros[:, 0].tolist() == [0, 7] * 32


def test_autogptqs_bias_of_zeros_is_ignored_and_any_other_is_refused(folders, edited, tmp_path):
    folder = edited("gptq", {f"{DOWN}.bias": torch.zeros(64, dtype=torch.float16)})
    assert_matches_transformers(make_runner(folder, BACK_ENDS["torch"]), folders("gptq")[1], TOLERANCE)
    edit_weights(folder, lambda tensors: tensors | {f"{DOWN}.bias": torch.ones(64)})
    with pytest.raises(BatonError, match=r"down_proj\.bias is not zero"):
        make_runner(folder, BACK_ENDS["torch"])


def test_a_group_index_of_minus_ones_means_the_usual_order(folders, edited):
    folder = edited("packed int4", {f"{DOWN}.weight_g_idx": torch.full((192,), -1, dtype=torch.int32)})
    assert dequantized(folder)[DOWN].equal(dequantized(folders("packed int4")[0])[DOWN])


def test_a_last_group_that_is_shorter_is_not_taken_for_even_groups(folders, edited):
    """192 inputs in groups of 128 have two scales, as they would in groups of 96."""
    original = load_file(folders("gptq")[0] / "model.safetensors")
    halves = {f"{DOWN}.{it}": original[f"{DOWN}.{it}"][[0, 2]] for it in ("scales", "qzeros")}
    folder = edited("gptq", halves | {f"{DOWN}.g_idx": None})
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(
        folder / "config.json",
        quantization_config=stated | {"dynamic": stated["dynamic"] | {"down": {"group_size": 128}}},
    )
    before, after = dequantized(folders("gptq")[0])[DOWN], dequantized(folder)[DOWN]
    ratio = original[f"{DOWN}.scales"][0].float() / original[f"{DOWN}.scales"][1].float()
    assert after[:, :64].equal(before[:, :64]) and after[:, 128:].equal(before[:, 128:])
    torch.testing.assert_close(after[:, 64:128], before[:, 64:128] * ratio[:, None])


def test_modelopts_blocks_of_fp8_have_scales_in_four_dimensions(tmp_path):
    stored, _ = fp8_checkpoint(tmp_path, "qwen block")
    expected, tensors = dequantized(stored), load_file(stored / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_inv")]:
        tensors[key.removesuffix("_inv")] = tensors.pop(key)[:, None, :, None]
    edit_weights(stored, lambda _: tensors)
    edit_json(stored / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"})
    assert dequantized(stored)[DOWN].equal(expected[DOWN])


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "int"} | weights}}}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4} | settings


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "'bitsandbytes'.*quant_method=fp8, compressed-tensors, modelopt, mxfp4, awq, gptq",
        ),
        ({"quant_method": ["awq"]}, r"\['awq'\]"),
        (compressed(num_bits=3), "type 'int3'"),
        (compressed(type="float", num_bits=6), "type 'float6'"),
        (compressed(type="float", num_bits=4, group_size=64), "group_size 64"),
        (compressed(type="float", num_bits=4, group_size=16, symmetric=False), "symmetric False"),
        (compressed(strategy="block"), "strategy 'block'"),
        (compressed(strategy="group", group_size=8), "group_size 8.*multiples of 16"),
        (compressed() | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"quant_method": "awq", "version": "GEMV"}, "version 'gemv'.*Supported: version='gemm'"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend 'llm-awq'"),
        (gptq(bits=3), "bits 3.*Supported: bits=4, 8"),
        (gptq(dynamic={".*down_proj": {"bits": 2}}), "bits 2"),
        (gptq(checkpoint_format="marlin"), "checkpoint_format 'marlin'"),
        (gptq(is_marlin_format=True), "is_marlin_format True.*Supported: is_marlin_format=False"),
        (gptq(pack_dtype="int16"), "pack_dtype 'int16'"),
        (gptq(rotation="hadamard"), "rotation 'hadamard'.*Supported: rotation unset"),
        (gptq(group_size="128"), "group_size '128'"),
        ({"quant_algo": "W4A8_NVFP4_FP8"}, "quant_algo 'W4A8_NVFP4_FP8' is not supported"),
        ({"quant_algo": "W4A16_AWQ"}, "'modelopt'.*quant_algo 'W4A16_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_AWQ"}}}, "'NVFP4_AWQ'"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(stated, named):
    with pytest.raises(BatonError, match=named):
        build_model({"model_type": "llama", "quantization_config": stated})


@pytest.mark.parametrize(
    ("name", "ending", "tensor", "message"),
    [
        ("awq", "qzeros", None, r"down_proj\.qweight is quantized, and has no qzeros"),
        ("awq", "qweight", torch.zeros(64, 24).int(), r"shape \[64, 24\], but .* I32 of shape \[192, 8\]"),
        ("awq", "scales", torch.ones(6, 64), "has 6 groups for 192 inputs, but config.json has the group_size 64"),
        ("awq", "scales", torch.ones(()), r"scales is F32 of shape \[\]"),
        ("gptq-act-order", "g_idx", None, "has no g_idx"),
        ("gptq-act-order", "g_idx", torch.full((192,), 6).int(), "group numbers from 0 to 5"),
        ("modelopt-nvfp4", "weight_scale_2", None, "has no weight_scale_2"),
        ("modelopt-nvfp4", "weight_scale_2", torch.tensor(torch.nan), "must be a positive number"),
        ("modelopt-nvfp4", "weight_scale", None, "has no weight_scale"),
        ("nvfp4", "weight_global_scale", torch.zeros(1), "must be a positive number"),
        ("mxfp4", "weight_scale", torch.ones(64, 6), r"is F32 .* calls for U8 of shape \[64, 6\]"),
        ("packed int4, asymmetric", "weight_zero_point", None, "has no weight_zero_point"),
        ("packed int4", "weight_packed", torch.zeros(64, 48).int(), r"calls for I32 of shape \[64, 24\]"),
        ("int4 in bytes", "weight", torch.full((64, 192), 8).char(), "do not fit config.json's 4 bits"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_refused(edited, name, ending, tensor, message):
    with pytest.raises(BatonError, match=message):
        dequantized(edited(name, {f"{DOWN}.{ending}": tensor}))


def test_packed_weights_that_the_config_does_not_state_are_named(edited):
    edit_json((folder := edited("gptq", {})) / "config.json", remove=["quantization_config"])
    with pytest.raises(BatonError, match=r"qweight is quantized, in a way that config\.json's quantization_config"):
        loader_for(folder)


@pytest.mark.parametrize("name", ["awq", "gptq", "packed int4, asymmetric", "modelopt-nvfp4"])
def test_any_rows_of_a_fused_matrix_are_read(folders, name):
    loader, model, _ = loader_for(folders(name)[0])
    whole = loader.weight(matrix := model.layers[0].self_attn.qkv_proj.matrices()[0]).dequantize(torch.float32)
    parts = [slice(3, 6), slice(9, 10), slice(77, None), slice(1, 60, 2)]
    fused = loader.weight(*(matrix._replace(rows=each) for each in parts))
    assert fused.matrix and fused.dequantize(torch.float32).equal(torch.cat([whole[each] for each in parts]))


def test_ranks_that_would_split_16_inputs_are_refused(tmp_path):
    stored, _ = compressed_checkpoint(tmp_path, COMPRESSED["nvfp4"], **SMALL_MOE | {"intermediate_size": 48})
    with pytest.raises(BatonError, match=rf"tensorParallel is 2, which would give each rank 24 inputs of {DOWN}"):
        loader_for(stored, None, TensorParallelGroup(0, 2))
