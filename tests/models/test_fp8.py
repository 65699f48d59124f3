"""FP8 weights against their dequantised checkpoints, and FP8 KV."""

import psutil
import pytest
import torch
from safetensors.torch import load_file

from baton.kernels.cpu.backend import NativeKernels, available_levels
from baton.kernels.fp8 import FP8, quantize
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.metadata import attention_metadata
from baton.kernels.self_test import check_kernels
from baton.layers.parallel import TensorParallelGroup
from baton.models.registry import build_model
from baton.quantization.fp8 import Fp8Weight
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.models.test_llama import edit_weights
from tests.support.checkpoints import MOE_MODELS, reference_logprobs, reference_model, tiny_checkpoint
from tests.support.quantised import FORMATS, fp8_checkpoint, with_kv_scales
from tests.support.steps import (
    BACK_ENDS,
    assert_matches_transformers,
    generate_with_logprobs,
    make_prompts,
    make_runner,
)

TOLERANCE = 1e-4  # of a logprob, in float32
ALL_VALUES = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().to(FP8)
each_level = pytest.mark.parametrize("level", available_levels())


@pytest.mark.parametrize(
    ("name", "config"),
    [
        *((name, {}) for name in FORMATS),
        ("qwen block", {"architecture": "qwen2", "hidden_size": 200, "intermediate_size": 300}),
        ("qwen block", MOE_MODELS["qwen3_moe"]),
    ],
)
def test_logits_match_the_dequantised_checkpoint(tmp_path, name, config):
    stored, dequantised = fp8_checkpoint(tmp_path, name, **config)
    assert sum(each.dtype == FP8 for each in load_file(stored / "model.safetensors").values()) >= 14
    for make_kernels in BACK_ENDS.values():
        assert_matches_transformers(make_runner(stored, make_kernels), dequantised, TOLERANCE)


def test_transformers_reads_qwens_format_as_these_tests_do(tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    stored, dequantised = fp8_checkpoint(tmp_path, "qwen block", architecture="qwen3")
    model = AutoModelForCausalLM.from_pretrained(
        stored, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    (tokens,) = make_prompts(20)
    theirs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    torch.testing.assert_close(theirs, reference_logprobs(dequantised, tokens), atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_weight_stays_in_8_bits(back_end):
    weight, kernels = (
        Fp8Weight(torch.ones(8192, 8192, dtype=FP8), torch.ones(8192, 64)),
        BACK_ENDS[back_end](torch.float32, None),
    )
    before = psutil.Process().memory_info().rss
    layer = weight.linear(kernels)
    assert psutil.Process().memory_info().rss - before < 1.2 * 8192**2
    assert layer(torch.ones(1, 8192)).eq(8192).all()


@each_level
def test_every_value_of_a_weight_is_read_exactly(level):
    weight = Fp8Weight(
        torch.stack([ALL_VALUES.view(torch.uint8).roll(row) for row in range(37)]).view(FP8),
        2.0 ** torch.randint(-9, 3, (37, 2)),
    )
    layer, expected = weight.linear(NativeKernels(torch.bfloat16, level)), weight.dequantize(torch.float32)
    assert layer(torch.eye(256)).T.equal(expected) and layer.rows(torch.arange(37)).equal(expected)


@each_level
def test_kv_is_rounded_as_torch_rounds_it_and_never_overflows(level):
    exact = ALL_VALUES.float().sort().values
    middles = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, middles, middles * 1.0001, middles * 0.9999, torch.tensor([465, -1e9, torch.inf])])
    shape, pages = AttentionShape(1, 1, len(values), 1, fp8=True), torch.zeros(1, 2, 1, 1, len(values), dtype=FP8)
    attention = NativeKernels(torch.bfloat16, level).attention(shape, attention_metadata([0], [1], [[0]], 1))
    attention.store((values / 4).repeat(1, 3), pages, torch.ones(1, len(values)), None, (1, 0.25))
    assert pages[0, 1, 0, 0].float().equal(quantize(values, 1, FP8).float())


@each_level
@pytest.mark.parametrize("shape", [(9, 3, 64, 16), (4, 1, 20, 2, frozenset(map(AttentionParams, [0, 9])))])
def test_attention_over_fp8_equals_plain_torch(level, shape):
    check_kernels(NativeKernels(torch.float32, level), torch.float32, AttentionShape(*shape, fp8=True))


def logprobs_with_rounded_kv(folder, tokens, scales):
    from transformers import DynamicCache

    class Rounding(DynamicCache):
        def update(self, keys, values, layer, *rest, **named):
            rounded = [
                (x / scale).clamp(-448, 448).to(FP8).float() * scale
                for x, scale in zip((keys, values), scales(layer), strict=True)
            ]
            return super().update(*rounded, layer, *rest, **named)

    with torch.inference_mode():
        return reference_model(folder)(torch.tensor([tokens]), past_key_values=Rounding()).logits[0].log_softmax(-1)


@pytest.mark.parametrize(("keys", "values"), [(1, 1), (0.03, 0.011)])
def test_fp8_kv_equals_transformers_with_a_cache_that_rounds(tmp_path, keys, values):
    folder, prompts = tiny_checkpoint(tmp_path), make_prompts(5, 40)

    def scales(layer):
        return (1, 1) if keys == 1 else (keys * (1 + layer), values * (1 + layer))

    for make_kernels in BACK_ENDS.values():
        runner = make_runner(folder if keys == 1 else with_kv_scales(folder, keys, values), make_kernels, fp8=True)
        answers, logprobs = generate_with_logprobs(runner, prompts, [9, 9])
        assert runner.pool.element_size() == 1
        for prompt, answer, actual in zip(prompts, answers, logprobs, strict=True):
            tokens, drawn = prompt + answer[:-1], slice(len(prompt) - 1, None)
            # On average, since a value at a tie may be rounded the other way.
            assert (actual - logprobs_with_rounded_kv(folder, tokens, scales)[drawn]).abs().mean() < 0.01
            assert (actual - reference_logprobs(folder, tokens)[drawn]).abs().mean() > 0.03


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"type": "float"} | weights}}}


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
        (compressed(strategy="group"), "strategy 'group'"),
        (compressed(symmetric=False), "symmetric False"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("fp8", "quantisation 'fp8'"),
    ],
)
def test_another_quantisation_is_refused_by_name(stated, named):
    with pytest.raises(BatonError, match=named):
        build_model({"model_type": "llama", "quantization_config": stated})


def test_scales_that_are_missing_misshapen_or_would_be_cut_are_refused(tmp_path):
    stored, _ = fp8_checkpoint(tmp_path, "qwen block")
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"

    def check(ranks=1, **overrides):
        checkpoint = read_checkpoint(stored, overrides)
        build_model(checkpoint.config, TensorParallelGroup(0, ranks)).find_weights(checkpoint)

    check(2)
    with pytest.raises(BatonError, match=r"64 inputs of model\.layers\.0\.self_attn\.o_proj"):
        check(4)
    with pytest.raises(BatonError, match=r"F8_E4M3.*quantization_config"):
        check(quantization_config=None)
    edit_weights(stored, lambda tensors: tensors | {name: torch.ones(2, 4)})
    with pytest.raises(BatonError, match=r"shape \[2, 4\].*\[4, 2\] for its blocks"):
        check()
    edit_weights(stored, lambda tensors: {key: each for key, each in tensors.items() if key != name})
    with pytest.raises(BatonError, match=r"up_proj\.weight is in FP8, and has no _scale"):
        check()
