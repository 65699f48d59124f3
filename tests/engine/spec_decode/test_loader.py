"""What a worker checks of its draft model, and the memory that it sets aside for it."""

import json
import shutil
import weakref

import pytest

from baton.config.environment import worker_environment
from baton.config.spec import PoolSpec
from baton.engine.loader import ModelLoader, open_model
from baton.utils.errors import BatonError
from baton.worker.core.memory import MemoryManager
from tests.support.checkpoints import tiny_checkpoint
from tests.support.folders import edit_json
from tests.support.recurrent import RECURRENT_MODELS
from tests.worker.test_model_check import MIB, assert_foretells_the_worker, check, settings_of


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def draft(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "draft")


def edit_tokenizer(folder, edit):
    edit(tokenizer := json.loads((path := folder / "tokenizer.json").read_text()))
    path.write_text(json.dumps(tokenizer))


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda it: edit_tokenizer(it, swap_two_tokens), "another vocabulary. Token .* is 'b' in it, and 'a' in the"),
        (lambda it: edit_tokenizer(it, lambda found: found["model"]["vocab"].pop("a")), "is missing in it"),
        (lambda it: edit_tokenizer(it, lambda found: found.pop("model")), "vocabulary cannot be read"),
        (lambda it: edit_json(it / "config.json", max_position_embeddings=32), "its context is 32 tokens"),
        (lambda it: edit_json(it / "config.json", model_type="gpt2", architectures=["GPT2LMHeadModel"]), "GPT2"),
        (lambda it: edit_json(it / "config.json", hidden_size=64), "shape"),
        pytest.param(
            lambda it: tiny_checkpoint(it, **RECURRENT_MODELS["nemotron 3"]), "recurrent layers", marks=pytest.mark.slow
        ),
        (shutil.rmtree, "not a folder"),
    ],
)
def test_a_draft_model_that_cannot_serve_is_refused_before_any_weight_loads(llama, draft, spoil, reason):
    spoil(draft)
    settings = settings_of(llama, draft_model=str(draft))
    with pytest.raises(BatonError, match=f"^The draft model {draft} cannot be used: .*{reason}"):
        ModelLoader(settings, open_model(settings))
    assert check(llama, draft_model=str(draft), speculative_tokens=0).drafts_from is None


def test_added_tokens_may_differ(llama, draft):
    edit_tokenizer(draft, lambda found: found["added_tokens"][0].update(content="<|another|>"))
    assert check(llama, draft_model=str(draft)).drafts_from == str(draft)


def test_the_kv_pool_leaves_the_memory_that_the_draft_model_takes(llama, draft):
    settings = {"memory_bytes": 720 * MIB, "max_requests": 8}
    without, report = check(llama, **settings), assert_foretells_the_worker(llama, draft_model=str(draft), **settings)
    slots = 8 * 2048 * report.kv.token_bytes
    assert 0 < report.working_bytes - without.working_bytes - without.weight_bytes - slots < 4 * MIB
    assert report.fit.pool_tokens < without.fit.pool_tokens


def test_released_memory_includes_the_draft_model_and_its_kv(llama, draft):
    settings = settings_of(llama, draft_model=str(draft), dtype="bfloat16", kv_cache_tokens=256, max_requests=2)
    loader = ModelLoader(settings, checkpoint := open_model(settings))
    _, runner = loader.start()
    assert loader.drafts._checkpoint.quantization == "int8"
    memory, model = MemoryManager(loader, runner, None), weakref.ref(runner.drafter._proposer.model)
    pool = weakref.ref(runner.drafter._proposer.pool)
    memory.change(("kv_cache",), None)
    assert model() and not pool()
    memory.change(("weights", "kv_cache"), None)
    assert not model()
    memory.change((), checkpoint)
    assert runner.drafter._proposer.pool.memory.nbytes == 2 * 2048 * runner.kv_spec.page_bytes // 16


def test_only_decode_gets_the_manifests_draft_model_and_it_takes_no_credentials():
    def spec(source):
        return PoolSpec.model_validate({"model": {"source": "a/b"}, "decode": {"engine": {"draftModel": source}}})

    assert worker_environment(spec("a/small"), "decode")["BATON_DRAFT_MODEL"] == "a/small"
    assert "BATON_DRAFT_MODEL" not in worker_environment(spec("a/small"), "prefill")
    with pytest.raises(ValueError, match="no credentials"):
        spec("redis://:secret@host/small")
