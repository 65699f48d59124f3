import gc
import json
import logging
import shutil
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from baton.config.settings import WorkerSettings
from baton.engine import loader
from baton.engine.kv_cache.sizing import PROCESS_BYTES
from baton.engine.lora.loading import open_adapter
from baton.engine.plan import StepPlan
from baton.protocol.job import SamplingParams
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.support.checkpoints import CHAT_TEMPLATE, reference_tokens, tiny_checkpoint
from tests.support.folders import edit_json, write_folder
from tests.support.steps import whole_segment

GIB = 1 << 30
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(loader.CausalLM, "load_weights", lambda *_: pytest.fail("The weights were loaded"))


def start(folder, **settings):
    settings = WorkerSettings(model=str(folder), **{"kernels": "native", "threads": 1} | settings)
    return loader.ModelLoader(settings, loader.open_model(settings)).start()


def test_a_started_model_answers_and_its_card_describes_it(folder, caplog):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 77])
    with caplog.at_level(logging.INFO, loader.__name__):
        card, runner = start(folder, max_requests=2)
    assert (card.name, card.context_tokens, card.vocab_size, card.end_tokens) == ("tiny", 4096, 259, [2, 77])
    assert card.fingerprint == read_checkpoint(folder).fingerprint()
    assert card.files["chat_template.jinja"] == CHAT_TEMPLATE
    assert (runner.pages, runner.max_batch_tokens) == (2 * 4096 // 16, 256)
    assert f"kernels {runner.kernels.name}, threads 1, dtype float32, KV pool 8192 tokens (24 MiB)" in caplog.text

    prompt = list(range(10, 30))
    plan = StepPlan([whole_segment(0, 0, prompt, [5, 2], SamplingParams(temperature=0))])
    assert runner.launch(plan)().tokens == [reference_tokens(folder, prompt, 1)]


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_a_model_is_built_once_and_the_loader_does_not_keep_its_weights(folder, implementation):
    settings = WorkerSettings(model=str(folder), implementation=implementation, threads=1, kv_cache_tokens=256)
    with mock.patch.object(loader, "build_model", wraps=loader.build_model) as build:
        model_loader = loader.ModelLoader(settings, read_checkpoint(folder))
        _, runner = model_loader.start()
    assert build.call_count == 1

    modules = weakref.WeakSet(runner.model.modules())
    runner.set_weights(None)
    gc.collect()
    assert not modules
    model_loader.check_successor(read_checkpoint(folder))


def test_settings_reach_the_card_and_the_runner(folder):
    overrides = {"max_position_embeddings": 5000}
    settings = {"model_name": "mine", "chat_template": "x", "page_size": 4, "max_batch_tokens": 7, "dtype": "bfloat16"}
    card, runner = start(folder, config_overrides=overrides, **settings)
    assert (card.name, card.chat_template, card.context_tokens) == ("mine", "x", 5000)
    assert card.fingerprint != read_checkpoint(folder).fingerprint()
    assert (runner.kv_spec.page_size, runner.max_batch_tokens, runner.pool.dtype) == (4, 7, torch.bfloat16)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [({"dtype": "bfloat16"}, "bfloat16"), ({"torch_dtype": "float16"}, "float16"), ({}, "float32")],
)
def test_auto_takes_the_dtype_from_the_checkpoint(folder, stated, expected):
    edit_json(folder / "config.json", remove=["dtype"], **stated)
    assert start(folder, kernels="auto")[1].kv_spec.dtype == expected


def test_an_end_token_that_no_file_states_is_the_architectures(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", remove=["eos_token_id"])
    assert start(folder)[0].end_tokens == [2]


@pytest.mark.parametrize(
    ("settings", "expected"), [({"max_context_tokens": 100}, 100), ({"kv_cache_tokens": 512}, 512)]
)
def test_the_context_is_the_least_of_its_limits(folder, settings, expected):
    assert start(folder, **settings)[0].context_tokens == expected


@pytest.mark.parametrize(("cores", "threads"), [(0.25, 1), (1.5, 1), (3.0, 3)])
def test_threads_are_whole_cores(folder, monkeypatch, cores, threads):
    monkeypatch.setattr(loader, "cpu_limit", lambda: cores)
    start(folder, threads=None)
    assert torch.get_num_threads() == threads


def test_adapters_must_fit_beside_a_full_pool(folder, tmp_path):
    def opened(rank, others=()):
        config = {"r": rank, "lora_alpha": 1}
        names = [f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_" for layer in range(3)]
        tensors = {f"{name}A.weight": torch.ones(rank, 128) for name in names}
        tensors |= {f"{name}B.weight": torch.ones(192, rank) for name in names}
        files = {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": save(tensors)}
        return open_adapter(WorkerSettings(model=str(folder)), runner, write_folder(tmp_path / "lora", files), others)

    whole = start(folder, memory_bytes=720 << 20)[1]
    runner = start(folder, memory_bytes=720 << 20, adapters_file="adapters.json", max_adapters=64)[1]
    assert runner.pages == pytest.approx(whole.pages * 7 / 8, abs=1)
    assert runner.spare_bytes == pytest.approx(whole.pool.nbytes / 8, rel=0.05)
    small = opened(8)
    for rank, others in [(128, []), (8, [small] * 1000)]:
        with pytest.raises(BatonError, match=r"adapters would take .* the KV pool leaves .* lower kvCacheTokens"):
            opened(rank, others)


def test_the_real_models_pool_follows_a_2_gib_limit(smollm, monkeypatch):
    monkeypatch.setattr(loader, "memory_limit", lambda: 2 * GIB)
    card, runner = start(smollm)
    assert (card.context_tokens, runner.kv_spec.dtype) == (8192, "bfloat16")
    assert GIB / 2 < runner.pool.nbytes < 2 * GIB - PROCESS_BYTES - (smollm / "model.safetensors").stat().st_size


@pytest.mark.usefixtures("no_loading")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_context_tokens": 4097}, "max_context_tokens .* is 4097, but the model's limit is 4096"),
        ({"memory_bytes": 100 << 20}, "The model does not fit.*memory_bytes setting is 100 MiB"),
        ({"memory_bytes": GIB, "kv_cache_tokens": 10**6}, "The KV pool does not fit; kv_cache_tokens"),
        ({"config_overrides": {"model_type": "gpt2"}}, "model_type 'gpt2'.*only GPT2LMHeadModel is a causal"),
        ({"config_overrides": {"dtype": "float8_e4m3fn"}}, "dtype 'float8_e4m3fn' is not supported"),
        ({"config_overrides": {"num_hidden_layers": 4}}, "lacks the tensor model.layers.3.* and 8 more"),
        ({"config_overrides": {"head_dim": 32}}, r"q_proj.weight has shape \[256, 128\], .* calls for \[128, 128\]"),
    ],
)
def test_bad_settings_are_refused_before_loading(folder, settings, message):
    with pytest.raises(BatonError, match=message):
        start(folder, **settings)


@pytest.mark.usefixtures("no_loading")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight,"),
        ({UP: torch.zeros(192, 128, dtype=torch.int8)}, f"{UP} is stored as I8"),
        ({UP: torch.zeros(192, 128, dtype=torch.float8_e4m3fn)}, f"{UP} is stored as F8_E4M3"),
        ({UP: torch.zeros(128, 192)}, f"{UP} has shape"),
    ],
)
def test_bad_tensors_are_refused_before_loading(original, folder, changes, message):
    tensors = load_file(original / "model.safetensors") | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    with pytest.raises(BatonError, match=message):
        start(folder)
