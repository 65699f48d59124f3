"""The check must foretell what a worker finds, so most tests compare the two."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from baton.config.settings import WorkerSettings
from baton.engine.loader import ModelLoader, open_model
from baton.store.weights import checkpoint as checkpoints
from baton.store.weights.pushed import ModelPusher
from baton.store.weights.source import inspect_checkpoint
from baton.utils.errors import BatonError
from baton.worker.model_check import check_model, require_servable
from tests.support.checkpoints import tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.recurrent import RECURRENT_MODELS
from tests.support.retrieval import tiny_encoder

MIB = 1 << 20


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "tiny")


def settings_of(model, **settings):
    return WorkerSettings(model=str(model), **{"kernels": "native", "threads": 1} | settings)


def check(model, gpu_bytes=None, **settings):
    settings = settings_of(model, **settings)
    return check_model(settings, inspect_checkpoint(settings), gpu_bytes)


def assert_foretells_the_worker(model, **settings):
    report, settings = check(model, **settings), settings_of(model, **settings)
    card, runner = ModelLoader(settings, open_model(settings)).start()
    tokens = runner.kv_spec.pool_tokens(runner.pages)
    assert (report.fit.pool_tokens, report.fit.context_tokens) == (tokens, card.context_tokens)
    assert report.kv.token_bytes * tokens == runner.pool.nbytes
    assert report.kv.state_bytes * report.fit.state_slots == runner.memory.nbytes - runner.pool.nbytes
    assert (report.tasks, report.implementation) == (card.tasks, runner.kv_spec.implementation)
    return report


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": "bfloat16", "kernels": "torch"},
        {"kv_dtype": "fp8"},
        {"kv_cache_tokens": 512},
        {"quantization": "int8"},
    ],
    ids=str,
)
def test_the_pool_and_the_context_are_those_that_a_worker_gets(llama, settings):
    report = assert_foretells_the_worker(llama, memory_bytes=720 * MIB, **settings)
    assert report.fit.pool_tokens < 256 * 4096  # so memory, and not maxRequests, set its size
    assert report.quantization == ["int8 (on load)"] * ("quantization" in settings)
    assert report.dtype == settings.get("dtype", "float32")
    assert report.kv.dtype == settings.get("kv_dtype", report.dtype)


def test_recurrent_states_take_their_share(tmp_path):
    folder = tiny_checkpoint(tmp_path, **next(iter(RECURRENT_MODELS.values())))
    assert assert_foretells_the_worker(folder, memory_bytes=720 * MIB).kv.state_bytes


def test_no_weight_is_read_or_hashed(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "file_digest", lambda _: pytest.fail("A file was hashed"))
    monkeypatch.setattr(
        "baton.quantization.readers.TensorReader.read", lambda *_, **__: pytest.fail("A tensor was read")
    )
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    assert check(folder, max_context_tokens=2).weight_bytes == pytest.approx(stored, abs=1024)


def test_pushed_weights_get_the_same_report_as_their_folder(llama, redis):
    ModelPusher(url := f"{redis.url}/tiny").run(checkpoints.read_checkpoint(llama), lambda _: None, lambda _: None)
    assert check(url) == check(llama)


def test_the_fallback_says_why_it_is_used(llama, tmp_path):
    assert check(llama).fallback_reason is None
    assert check(llama, implementation="transformers").fallback_reason == "The implementation setting asks for it"
    report = assert_foretells_the_worker(llama, config_overrides={"hidden_act": "gelu"}, memory_bytes=800 * MIB)
    assert report.implementation.startswith("transformers")
    assert report.fallback_reason == "The activation 'gelu' (hidden_act) is not supported"
    with pytest.raises(BatonError, match=r"needs a native implementation.* Set tensorParallel to one of: 1\.$"):
        check(llama, implementation="transformers", tensor_parallel=2)


def test_the_parser_is_the_detected_or_the_chosen_one(llama):
    hermes = "{% for message in messages %}{{ message.content }}{% endfor %}<tool_call>"
    parsers = [check(llama, **each).parser for each in ({}, {"chat_template": hermes}, {"parser": "llama3"})]
    assert parsers == ["none", "hermes", "llama3"]


def test_a_vision_model_counts_its_tower(vision_model):
    folder = vision_model("idefics3")
    stored = sum(each.nbytes for each in load_file(folder / "model.safetensors").values())
    report = check(folder, max_context_tokens=2)
    assert report.takes_images and report.weight_bytes == pytest.approx(stored, rel=0.02)


@pytest.mark.parametrize(("scores", "task"), [(False, "embed"), (True, "rerank")])
def test_an_encoder_has_no_kv_and_no_parser(tmp_path, scores, task):
    folder = tiny_encoder(tmp_path, "bert", scores)
    report = check(folder)
    assert (report.tasks, report.kv, report.parser, report.context_tokens) == ((task,), None, None, 200)
    assert report.weight_bytes == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.1)
    assert report.fit.refusal is None and "does not fit" in check(folder, memory_bytes=100 * MIB).fit.refusal
    with pytest.raises(BatonError, match="an encoder is not split"):
        check(folder, tensor_parallel=2)


def test_too_little_memory_refuses_a_worker_and_not_the_model(llama):
    settings = settings_of(llama, memory_bytes=100 * MIB)
    refusal = check(llama, memory_bytes=100 * MIB).fit.refusal
    for start in require_servable, lambda *both: ModelLoader(*both).start():
        with pytest.raises(BatonError, match="The model does not fit") as raised:
            start(settings, open_model(settings))
        assert str(raised.value) == refusal


def test_a_fault_that_no_size_mends_is_not_blamed_on_the_size(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(BatonError, match=r"lacks the tensor model.norm.weight, which config.json calls for$"):
        check(folder, tensor_parallel=3)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", '{"model": 1}', "Cannot load tokenizer.json"),
        ("hf_quant_config.json", json.dumps({"quantization": {"quant_algo": "W3"}}), "modelopt.*W3"),
    ],
)
def test_a_bad_text_file_is_refused(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(BatonError, match=message):
        check(folder)


def test_the_quantization_in_config_json_wins_over_modelopts_own_file(folder):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    for tokenizer in True, False:
        stated = checkpoints.read_checkpoint(folder, tokenizer=tokenizer).config["quantization_config"]
        assert stated == {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert checkpoints.read_checkpoint(folder).config["quantization_config"] == {"quant_method": "fp8"}
