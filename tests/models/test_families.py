"""Each family of `tests/support/families.py` against transformers, and the settings that its releases vary."""

import copy
import functools
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel

from baton.config.hf_config import language_config
from baton.engine.loader import context_tokens
from baton.kernels.torch_backend import TorchKernels
from baton.layers.parallel import TensorParallelGroup
from baton.layers.rotary import RotaryEmbedding
from baton.models.decoder import DecoderModel
from baton.models.registry import build_model
from baton.utils.errors import BatonError
from tests.models.test_llama import TOKENS, assert_matches, edit_weights
from tests.support.checkpoints import MOE_MODELS, reference_logprobs, reference_model, tiny_checkpoint
from tests.support.decoding import described, load, logprobs
from tests.support.families import FAMILIES, LONG_ROPE, WRAPPED, YARN
from tests.support.folders import edit_json
from tests.support.lora import Lora
from tests.support.real_models import real_model
from tests.support.steps import (
    BACK_ENDS,
    assert_matches_transformers,
    generate,
    generate_with_logprobs,
    make_prompts,
    make_runner,
    one_thread,  # noqa: F401
)

slow = pytest.mark.slow
SLIDING, FULL = "sliding_attention", "full_attention"
VARIANTS = {
    "phi-3": {"architecture": "phi3", "pad_token_id": 0, "hidden_size": 384, "head_dim": 96, "sliding_window": 7},
    "smollm3, stated layers": FAMILIES["smollm3"]
    | {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 6, "mlp_bias": True},
    "olmo 2, biases": FAMILIES["olmo 2"] | {"attention_bias": True, "num_key_value_heads": 4},
    "granite, biases": FAMILIES["granite"] | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granite, shared": FAMILIES["granite moe"] | {"architecture": "granitemoeshared", "shared_intermediate_size": 96},
    "granite 4 h, one group": FAMILIES["granite 4 h"]
    | {"mamba_n_groups": 1, "mamba_proj_bias": True, "mamba_conv_bias": False, "num_local_experts": 0},
    "gpt-oss, stated layers": FAMILIES["gpt-oss"] | {"layer_types": [FULL, SLIDING, SLIDING, FULL]},
    "glm-4.5-air": FAMILIES["glm-4.5"] | {"use_qk_norm": False, "n_group": 2, "first_k_dense_replace": 2},
    "glm-4.7-flash, stated layers": FAMILIES["glm-4.7-flash"] | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    "mistral 4, groups, no wrapper": FAMILIES["mistral 4"] | {"n_group": 4, "topk_group": 2, "wrapper": None},
}
MODELS = FAMILIES | WRAPPED | VARIANTS | MOE_MODELS


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name: tiny_checkpoint(tmp_path_factory.mktemp("family"), **MODELS[name]))


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: shutil.copytree(folders(name), tmp_path / "copy")


@pytest.mark.parametrize("name", [*FAMILIES, *(pytest.param(name, marks=slow) for name in WRAPPED | VARIANTS)])
def test_it_equals_transformers(folders, name):
    for make_kernels in BACK_ENDS.values():
        assert_matches_transformers(make_runner(folders(name), make_kernels), folders(name), 1e-4)


@slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "granite 4 h"])
def test_bfloat16_activations_err_at_most_twice_as_much_as_transformers(folders, name):
    """The median, since rounding may change a token's experts."""
    folder, dtype = folders(name), torch.bfloat16
    ours = logprobs(load(folder, TorchKernels(torch.device("cpu"), dtype), dtype), TOKENS, dtype)
    exact, theirs = reference_logprobs(folder, TOKENS), reference_logprobs(folder, TOKENS, "bfloat16")
    assert (ours - exact).abs().median() <= 2 * (theirs - exact).abs().median()


@slow
@pytest.mark.parametrize(
    "release", ["gpt-oss-20b", "glm-4.7", "glm-4.7-flash", "minimax-m2.7", "kimi-k2.5", "mistral-small-4", "phi-4-mini"]
)
def test_the_rotary_table_and_the_scale_of_a_release_equal_those_of_transformers(release):
    stated = language_config(real_model(release).config) | {"num_hidden_layers": 1}
    stated = {key: value for key, value in stated.items() if key not in ("layer_types", "quantization_config")}
    ours = build_model(stated)
    (rotary,) = [each for each in ours.modules() if isinstance(each, RotaryEmbedding)]
    rotary.load(SimpleNamespace(context_tokens=4096, kernels=SimpleNamespace(device="cpu")))
    config = AutoConfig.for_model(
        **copy.deepcopy(stated) | ({"model_type": "deepseek_v3"} if "kimi" in release else {})
    )
    with torch.device("meta"):
        theirs = AutoModel.from_config(config)
    cos, sin = type(theirs.rotary_emb)(config)(torch.ones(1), torch.arange(4096)[None])
    expected = torch.cat([each[0, :, : rotary.size // 2] for each in (cos, sin)], dim=1)
    assert rotary.size == 2 * len(theirs.rotary_emb.inv_freq)
    torch.testing.assert_close(rotary.table, expected, atol=2e-3, rtol=0)  # The angles reach 4096 in float32.
    (attention,) = ours.attention_layers()
    # Mistral's params.json has `apply_scale: false`, which vLLM and SGLang follow and transformers does not.
    scale = 128**-0.5 if release == "mistral-small-4" else theirs.layers[0].self_attn.scaling
    assert (attention.params.scale or attention.head_size**-0.5) == pytest.approx(scale)


@slow
@pytest.mark.parametrize("name", FAMILIES)
def test_decode_steps_are_replayed(folders, name):
    runner = make_runner(folders(name), BACK_ENDS["portable"])
    with mock.patch.object(DecoderModel, "__call__", autospec=True, side_effect=DecoderModel.__call__) as forward:
        generate(runner, make_prompts(5), [12])
    assert forward.call_count == 2  # the prompt, and one recording


@slow
@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("smollm3", "smollm3-3b"),
        ("olmo 2", "olmo-2-1b"),
        ("granite", "granite-3.3-2b"),
        ("granite moe", "granite-3.1-1b-a400m"),
        ("granite 4", "granite-4.0-350m"),
        ("glm-4.5", "glm-4.5-fp8"),
        ("glm-4.7-flash", "glm-4.7-flash"),
        ("minimax m2", "minimax-m2.7"),
        ("kimi k2.5", "kimi-k2.5"),
        ("gpt-oss", "gpt-oss-20b"),
    ],
)
def test_a_tiny_checkpoint_has_the_tensor_names_of_the_release(folders, name, release):
    def kinds(names):
        """Without numbers, and as they are before quantization."""
        kept = [name for name in names if not re.match(real.unused, name) and not re.search(ignored, name)]
        return {re.sub(r"\.\d+\.", ".N.", re.sub("_(blocks|packed)$", "", name)) for name in kept}

    real, ignored = real_model(release), r"_scale|_shape$|inv_freq|^lm_head|mm_projector"
    assert kinds(load_file(folders(name) / "model.safetensors")) == kinds(real.table)


@slow
@pytest.mark.parametrize("name", ["granite moe", "glm-4.5", "minimax m2", "kimi k2.5", "mixtral", "qwen3_moe"])
def test_experts_as_transformers_5_holds_them(folders, tmp_path, name):
    reference_model(folders(name)).save_pretrained(tmp_path, save_original_format=False)
    shutil.copy(folders(name) / "tokenizer.json", tmp_path)
    assert any(each.endswith("experts.gate_up_proj") for each in load_file(tmp_path / "model.safetensors"))
    assert_matches(load(tmp_path), folders(name))


@pytest.mark.parametrize("name", ["mistral 4", "gpt-oss"])
def test_stacked_experts_as_a_quantizer_splits_them(folders, copy_of, name):
    def split(tensors):
        for stacked in [each for each in tensors if ".experts." in each]:
            prefix, matrix, bias = re.fullmatch(r"(.*)\.(\w+_proj)(_bias)?", stacked).groups()
            for number, rows in enumerate(tensors.pop(stacked)):
                rows = rows.t() if name == "gpt-oss" else rows
                gate, up = (rows[::2], rows[1::2]) if name == "gpt-oss" else rows.chunk(2)
                parts = {"gate_proj": gate, "up_proj": up} if matrix == "gate_up_proj" else {matrix: rows}
                ending = "bias" if bias else "weight"
                tensors |= {f"{prefix}.{number}.{part}.{ending}": it.contiguous() for part, it in parts.items()}
        return tensors

    edit_weights(folder := copy_of(name), split)
    assert any(".experts.0.up_proj." in each for each in load_file(folder / "model.safetensors"))
    assert_matches(load(folder), folders(name))


@slow
def test_qwen3_vl_experts_stacked_either_way(folders, copy_of):
    def transposed(tensors):
        return {name: it.mT.contiguous() if ".experts." in name else it for name, it in tensors.items()}

    edit_weights(folder := copy_of("qwen3-vl moe"), transposed)
    assert_matches(load(folder), folders("qwen3-vl moe"))


@slow
def test_qwen2_vl_as_it_was_released_with_no_text_config(folders, copy_of):
    folder = copy_of("qwen2.5-vl")
    text = AutoConfig.from_pretrained(folder).text_config.to_dict()
    flat = {key: value for key, value in text.items() if key not in ("model_type", "architectures", "rope_parameters")}
    scaling = {"type": "mrope", "mrope_section": [12, 10, 10]}
    edit_json(folder / "config.json", remove=["text_config"], **flat, rope_scaling=scaling, rope_theta=5e4)
    assert_matches(load(folder), folders("qwen2.5-vl"))


def test_a_wrapper_passes_on_its_tied_embeddings_and_its_quantization():
    wrapper = {"model_type": "mistral3", "text_config": {"model_type": "ministral3", "num_hidden_layers": 1}}
    assert not build_model(wrapper).may_tie and build_model(wrapper | {"tie_word_embeddings": True}).may_tie
    with pytest.raises(BatonError, match="bitsandbytes"):
        build_model(wrapper | {"quantization_config": {"quant_method": "bitsandbytes"}})


def test_an_added_rope_scaling_keeps_the_partial_rotary():
    saved = {"model_type": "glm4_moe", "num_hidden_layers": 1, "head_dim": 128}
    saved |= {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25}, "rope_scaling": YARN}
    assert build_model(saved).layers[0].self_attn.rotary.size == 32


@pytest.mark.parametrize("spelling", ["longrope", "su", "yarn"])
def test_longrope_as_the_releases_spell_it(folders, copy_of, spelling):
    folder, factors = copy_of("phi-4-mini"), {key: LONG_ROPE[key] for key in ("short_factor", "long_factor")}
    old = {"rope_scaling": {"type": spelling, **factors}, "partial_rotary_factor": 0.75, "rope_theta": 1e4}
    edit_json(folder / "config.json", remove=["rope_parameters"], sliding_window=262144, **old)
    assert_matches(model := load(folder), folders("phi-4-mini"))
    assert model.context_tokens == 1024 and not model.kv_cache_spec(16, "float32").windows


def test_use_long_rope_gives_every_token_the_factors_of_a_long_sequence(tmp_path):
    folder = tiny_checkpoint(tmp_path, **FAMILIES["phi-4-mini"] | {"original_max_position_embeddings": 32})
    assert_matches(model := load(folder, overrides={"use_long_rope": True}), folder)
    assert model.context_tokens == 4096 and len(TOKENS) > 32
    assert (logprobs(load(folder), TOKENS) - reference_logprobs(folder, TOKENS)).abs().max() > 0.1


@slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [("phi-4-mini", "all-linear"), ("granite 4", ["q_proj", "o_proj", "input_linear", "output_linear"])],
)
def test_adapters_on_fused_matrices_equal_peft(folders, tmp_path, name, targets):
    from baton.engine.lora.peft import read_adapter

    lora, (prompt,) = Lora(folders(name), tmp_path, 0, r=4, target_modules=targets), make_prompts(16)
    for back_end in ("torch", "portable"):
        runner = make_runner(folders(name), BACK_ENDS[back_end])
        adapter = read_adapter(tmp_path, runner.adapters.targets, runner.dtype, [])
        runner.adapters.find = {adapter.digest: adapter}.__getitem__
        (answer,), (actual,) = generate_with_logprobs(runner, [prompt], [6], adapters=[adapter.digest])
        expected = lora.logprobs(tokens := prompt + answer[:-1])
        torch.testing.assert_close(actual, expected[15:], atol=1e-4, rtol=0)
        assert (expected - reference_logprobs(folders(name), tokens)).abs().max() > 0.01


@pytest.mark.parametrize(
    "model_type", sorted({each["architecture"] for each in MODELS.values()} - {"kimi_k2", "granitemoehybrid"})
)
def test_absent_keys_mean_what_they_do_in_transformers(model_type):
    small = {"model_type": model_type, "num_hidden_layers": 4}
    small |= {"head_dim": 128} if model_type in ("glm4_moe", "glm4v_moe_text") else {}  # The default has 42 values.
    assert described(small) == described(AutoConfig.for_model(**small).to_dict())


def test_absent_keys_of_a_hybrid_granite_mean_what_they_do_in_transformers():
    small = {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    assert described(small) == described(AutoConfig.for_model(**small).to_dict())


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("phi3", {"partial_rotary_factor": 0.01}),
        ("phi3", {"partial_rotary_factor": 2}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("olmo2", {"hidden_act": "gelu"}),
        ("granite", {"residual_multiplier": 0}),
        ("granitemoe", {"num_experts_per_tok": 0}),
        ("granitemoehybrid", {"position_embedding_type": "alibi"}),
        ("granitemoehybrid", {"mamba_n_heads": 7}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}),
        ("minimax_m2", {"attn_type_list": [0]}),
        ("minimax_m2", {"qk_norm_type": "per_head"}),
        ("kimi_k2", {"index_topk": 2048}),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(model_type, change):
    with pytest.raises(BatonError, match=next(iter(change))):
        build_model({"model_type": model_type} | change)


def test_a_mamba_layer_with_one_group_is_not_sharded():
    with pytest.raises(BatonError, match=r"does not divide the number of Mamba groups \(1\)"):
        build_model({"model_type": "granitemoehybrid"}, TensorParallelGroup(0, 2))


@pytest.mark.parametrize("name", ["glm-4.5", "minimax m2"])
@pytest.mark.parametrize("back_end", [*BACK_ENDS, "16-bit activations"])
def test_a_sigmoid_router_keeps_its_float32_weight_in_a_bfloat16_model(folders, name, back_end):
    dtype, make_kernels = torch.bfloat16, BACK_ENDS.get(back_end)
    kernels = make_kernels(dtype, None) if make_kernels else TorchKernels(torch.device("cpu"), dtype)
    with mock.patch.object(kernels, "route") as route:
        router = load(folders(name), kernels, dtype).layers[1].mlp.router
    stored = load_file(folders(name) / "model.safetensors")[f"{router.prefix}.weight"]
    x = torch.randn(50, 128, generator=torch.Generator().manual_seed(0)).to(kernels.activation_dtype)
    with mock.patch.object(kernels, "unfused") as unfused:
        router(x)
    torch.testing.assert_close(route.call_args.args[0], x.float() @ stored.T, atol=1e-5, rtol=0)
    unfused.assert_not_called()


@pytest.mark.parametrize("ending", ["pre_quant_scale", "smooth_scale", "pre_quant_zero_point"])
def test_an_unread_scale_that_may_change_the_answer_is_refused(copy_of, ending):
    name = f"model.layers.1.mlp.down_proj.{ending}"
    edit_weights(folder := copy_of("granite"), lambda tensors: tensors | {name: torch.ones(192)})
    with pytest.raises(BatonError, match=f"has the tensor {name}, which config.json does not call for"):
        load(folder)


def test_scales_of_activations_and_of_kv_may_go_unread(copy_of):
    endings = "q_scale attn.k_scale kv_scale prob_scale prob_output_scale k_zero_point q_proj.output_scale"
    endings += " o_proj.input_scale_ub o_proj.input_global_scale o_proj.input_zero_point o_proj.activation_scale"
    scales = {f"model.layers.1.self_attn.{ending}": torch.ones(1) for ending in endings.split()}
    edit_weights(folder := copy_of("granite"), lambda tensors: tensors | scales)
    assert_matches(load(folder), folder)


def test_a_context_beyond_the_short_factors_is_refused_with_the_remedy():
    config, settings = real_model("phi-4-mini").config, SimpleNamespace(max_context_tokens=8192)
    short, long = build_model(config), build_model(config | {"use_long_rope": True})
    with pytest.raises(BatonError, match=r"limit is 4096\. Set use_long_rope to true in configOverrides .* 131072"):
        context_tokens(settings, short.context_tokens, short.context_advice)
    assert (context_tokens(settings, long.context_tokens), long.context_advice) == (8192, "")


def test_granite_takes_a_residual_stream_near_the_limit_of_float16(copy_of):
    """Divided by residual_multiplier, it would overflow."""

    def add_outlier(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 30_000 / FAMILIES["granite"]["embedding_multiplier"]
        return tensors

    edit_weights(folder := copy_of("granite"), add_outlier)
    dtype = torch.float16
    ours = logprobs(load(folder, TorchKernels(torch.device("cpu"), dtype), dtype), TOKENS, dtype)
    torch.testing.assert_close(ours, reference_logprobs(folder, TOKENS), atol=0.02, rtol=0)
