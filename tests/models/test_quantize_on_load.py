"""`model.quantization`: how well it rounds, what it leaves alone, and that ranks change nothing."""

import hashlib
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from baton.config.environment import worker_environment
from baton.config.settings import WorkerSettings
from baton.config.spec import PoolSpec
from baton.engine.encoders.loader import EncoderLoader
from baton.kernels.cpu.backend import available_levels
from baton.layers.parallel import TensorParallelGroup
from baton.quantization.base import WeightShard
from baton.quantization.on_load import on_load_format, vocabulary_format
from baton.store.weights.checkpoint import QUANTIZATION_VERSION, StoredTensor, read_checkpoint
from baton.utils.errors import BatonError
from baton.worker.hub_revision_pins import origin_of
from tests.models.test_startup import start
from tests.support.checkpoints import DEEPSEEK_V3, tiny_checkpoint
from tests.support.families import FAMILIES
from tests.support.lora import assert_mixed_batches_match_peft
from tests.support.quantised import (
    ON_LOAD,
    WIDE,
    WIDE_MOE,
    assert_stays_small,
    dequantized,
    loader_for,
    quantized_checkpoint,
    quantized_on_load,
)
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.retrieval import tiny_encoder
from tests.support.steps import BACK_ENDS, assert_matches_transformers, make_runner, one_thread  # noqa: F401

slow = pytest.mark.slow
TOLERANCE = 1e-4  # of a logprob, in float32
HALF_TOLERANCE = 0.2  # in bfloat16
each_kind = pytest.mark.parametrize("quantization", ON_LOAD)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"), dtype="bfloat16", **WIDE_MOE)


def rounded(quantization, weight, **shard):
    content = weight.float().numpy().tobytes()
    stored = StoredTensor("", "", "F32", tuple(weight.shape), lambda span: bytearray(content[span.start : span.stop]))
    chosen = vocabulary_format("int4") if quantization == "vocabulary" else on_load_format(quantization)
    loaded = chosen.load({"w.weight": stored}, WeightShard("w", stored.shape, **shard), weight.dtype)
    return loaded.dequantize(torch.float32)


@pytest.mark.parametrize("quantization", ["int4", *(pytest.param(each, marks=slow) for each in ("int8", "fp8"))])
def test_it_equals_transformers_with_the_rounded_weights_and_stays_small(source, tmp_path, quantization):
    plain = quantized_on_load(source, tmp_path / "plain", quantization)
    for back_end, make_kernels in BACK_ENDS.items():
        runner = make_runner(source, make_kernels, quantization=quantization)
        assert_stays_small(runner, back_end, source, 4.8 if quantization == "int4" else 8.3, quantization)
        assert_matches_transformers(runner, plain, TOLERANCE)


@pytest.mark.parametrize(
    ("quantization", "error"), [("int8", 0.0063), ("vocabulary", 0.0057), ("fp8", 0.028), ("int4", 0.083)]
)
def test_the_error_is_that_of_rounding_to_nearest(quantization, error):
    """Of normal values, in rows whose sizes differ by a factor of up to 2 ** 40, and across several chunks."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(600, 1024, generator=generator) * 2.0 ** torch.randint(-30, 10, (600, 1), generator=generator)
    relative = (rounded(quantization, weight) - weight).norm(dim=1) / weight.norm(dim=1)
    assert 0.85 * error < relative.mean() < error and relative.max() < 1.25 * error


@each_kind
def test_zeros_stay_zeros_and_groups_of_one_sign_fit(quantization):
    weight = torch.zeros(4, 128)
    weight[1], weight[2], weight[3, 5] = torch.linspace(1, 2, 128), -torch.linspace(1, 2, 128), 65504
    result = rounded(quantization, weight)
    assert result[weight == 0].eq(0).all()
    torch.testing.assert_close(result, weight, rtol=0.07, atol=0)


def test_int4_keeps_the_largest_weight_of_each_group():
    weight = torch.randn(96, 384, generator=torch.Generator().manual_seed(0)) ** 3
    groups, result = weight.view(-1, 32), rounded("int4", weight).view(-1, 32)
    largest = groups.abs().argmax(1, keepdim=True)
    torch.testing.assert_close(result.gather(1, largest), groups.gather(1, largest), rtol=2**-8, atol=0)


@each_kind
def test_any_shard_has_the_values_of_the_whole(quantization):
    weight = torch.randn(96, 384, generator=torch.Generator().manual_seed(0))
    whole = rounded(quantization, weight)
    for ranks in (2, 3, 4, 8, 24):
        for start_at in range(0, 384, size := 384 // ranks):
            columns = slice(start_at, start_at + size)
            assert rounded(quantization, weight, columns=columns).equal(whole[:, columns])
    assert rounded(quantization, weight, rows=slice(33, 71, 2)).equal(whole[33:71:2])


def test_the_rounding_changes_only_with_its_version():
    """KV in the tiers outlives a release, and is found by the fingerprint."""
    weight = (torch.arange(128 * 256) * 7919 % 1009 - 480).view(128, 256) / 4096
    kinds = *ON_LOAD, "vocabulary"
    digests = [hashlib.sha256(rounded(each, weight).numpy().tobytes()).hexdigest()[:8] for each in kinds]
    assert (QUANTIZATION_VERSION, digests) == (2, ["c0cc48a3", "2c370d01", "ad6c4c3b", "79d9df17"])


@pytest.mark.parametrize(
    ("config", "kept", "quantized"),
    [
        (WIDE_MOE | {"num_experts": 72}, "mlp.gate", "experts.71.down_proj"),
        pytest.param(DEEPSEEK_V3, "kv_b_proj", "q_b_proj", marks=slow),
        pytest.param(RECURRENT_MODELS["qwen3-next"], "in_proj_ba shared_expert_gate", "in_proj_qkvz", marks=slow),
    ],
)
def test_routers_and_gates_stay_as_they_are(tmp_path, config, kept, quantized):
    formats = loader_for(tiny_checkpoint(tmp_path, **config), "int4")[2].formats

    def names_of(ending):
        return {each.name for name, each in formats.items() if name.endswith(ending)}

    assert [names_of(each) for each in kept.split()] == [{""}] * len(kept.split())
    assert names_of(quantized) == {"int4 (on load)"}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("quantization", "name"), [("int4", "int8 (on load)"), ("int8", "int8 (on load)"), ("fp8", "")]
)
def test_integer_formats_hold_the_vocabulary_in_int8_and_a_tied_one_once(tmp_path, quantization, name, tied):
    folder = tiny_checkpoint(tmp_path, tie_word_embeddings=tied, num_hidden_layers=1)
    loader, model, weights = loader_for(folder, quantization)
    loader.load(model)
    assert [weights.formats[each].name for each in ("model.embed_tokens", "lm_head")] == [name] * 2
    assert (model.lm_head.kernel is model.embed_tokens.kernel) == tied
    assert not name or loader_for(folder, quantization)[0].weight(*model.lm_head.matrices()).matrix.int16_activations


@slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
@pytest.mark.parametrize("level", available_levels())
def test_in_16_bits_the_logprobs_stay_close_with_quantized_activations(tmp_path, quantization, level):
    source = tiny_checkpoint(tmp_path / "source", dtype="bfloat16", **WIDE)
    runner = make_runner(source, BACK_ENDS[level], "bfloat16", quantization=quantization)
    assert_matches_transformers(runner, quantized_on_load(source, tmp_path / "plain", quantization), HALF_TOLERANCE)


@slow
@each_kind
def test_stacked_and_interleaved_experts_are_rounded_row_by_row(tmp_path, quantization):
    folder, name = tiny_checkpoint(tmp_path, **FAMILIES["gpt-oss"]), "model.layers.1.mlp.experts"
    expected = rounded(quantization, load_file(folder / "model.safetensors")[f"{name}.gate_up_proj"][3].T.contiguous())
    assert dequantized(folder, quantization)[f"{name}.3.gate_up_proj"].equal(expected)


@slow
def test_it_takes_adapters(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    runner = make_runner(source, list(BACK_ENDS.values())[1], quantization="int4")
    assert_mixed_batches_match_peft(runner, quantized_on_load(source, tmp_path / "plain", "int4"), tmp_path, TOLERANCE)


def test_each_value_has_its_own_fingerprint_and_its_own_admin_state(source):
    checkpoint, values = read_checkpoint(source), [None, *ON_LOAD]
    assert len({replace(checkpoint, quantization=each).fingerprint() for each in values}) == len(values)
    assert len({origin_of(WorkerSettings(model="a/b", quantization=each)) for each in values}) == len(values)
    card, _ = start(source, quantization="int8")
    assert card.fingerprint == replace(checkpoint, quantization="int8").fingerprint()


def test_both_roles_get_the_manifests_value():
    spec = PoolSpec.model_validate({"model": {"source": "a/b", "quantization": "int4"}})
    assert [worker_environment(spec, role)["BATON_QUANTIZATION"] for role in ("prefill", "decode")] == ["int4"] * 2


def test_a_checkpoint_that_is_quantized_already_is_refused(tmp_path):
    with pytest.raises(BatonError, match="is quantized already, so quantization must be unset"):
        start(quantized_checkpoint(tmp_path, "awq")[0], quantization="int4")


@slow
def test_a_model_that_it_would_leave_unchanged_is_refused(source, tmp_path):
    with pytest.raises(BatonError, match=r"applies to no matrix.*native implementation"):
        start(tiny_checkpoint(tmp_path / "llama"), quantization="int8", implementation="transformers")
    settings = WorkerSettings(model=str(encoder := tiny_encoder(tmp_path / "encoder", "bert")), quantization="int8")
    with pytest.raises(BatonError, match="applies to no matrix"):
        EncoderLoader(settings, replace(read_checkpoint(encoder), quantization="int8"))


def test_ranks_that_would_split_16_inputs_are_refused(tmp_path):
    folder = tiny_checkpoint(tmp_path, intermediate_size=80, num_hidden_layers=1)
    with pytest.raises(BatonError, match="tensorParallel is 2, which would give each rank 40 inputs"):
        loader_for(folder, "int8", TensorParallelGroup(0, 2))
