"""Each family of encoders and each setting of sentence-transformers, against that library."""

import json
from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.api.model import ServedModel
from baton.api.pooling.embeddings import EmbeddingRequest
from baton.api.pooling.inputs import truncate_pair
from baton.api.pooling.rerank import RerankRequest
from baton.config.settings import WorkerSettings
from baton.engine.encoders.loader import EncoderLoader
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.support.checkpoints import byte_tokenizer
from tests.support.folders import edit_json
from tests.support.retrieval import reference_scores, reference_vectors, texts, tiny_encoder, with_modules
from tests.support.steps import one_thread  # noqa: F401

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"]
TEXTS = [*texts(1, 2, 3, 30, 4, 90, 2000), "", "a <|im_start|> padding token"]
CUT = {"truncate_prompt_tokens": -1}  # as the library does unasked
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def run(folder, request):
    loader = EncoderLoader(WorkerSettings(model=str(folder), threads=1), checkpoint := read_checkpoint(folder))
    model, jobs = request.jobs(ServedModel(loader.card))
    vectors = [array("f", each) for own in loader.encoder(checkpoint)(jobs) for each in own]
    return vectors, model.pooling_tokenizer(loader.card.tasks[0]).settings


def embed(folder, inputs):
    vectors, settings = run(folder, request := EmbeddingRequest.model_validate({"input": inputs} | CUT))
    return [request.format_vector(each, settings) for each in vectors]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_inputs_are_embedded_and_pairs_scored_as_padded_ones_are(tmp_path, family):
    plain, cross = tiny_encoder(tmp_path / "plain", family), tiny_encoder(tmp_path / "cross", family, scores=True)
    np.testing.assert_allclose(embed(plain, TEXTS), reference_vectors(plain, TEXTS), atol=1e-4)
    documents = TEXTS[
        :-1
    ]  # In a pair, the last one's special token is text: see tests/api/input/test_control_tokens.py.
    for query in texts(3, 60):
        logits, settings = run(cross, RerankRequest.model_validate({"query": query, "documents": documents} | CUT))
        scores = 1 / (1 + np.exp(-np.array(logits)[:, 0]))
        assert settings.sigmoid and scores.std() > 1e-3
        np.testing.assert_allclose(scores, reference_scores(cross, query, documents), atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"modes": MODES, "normalised": False},
        {"modes": "cls", "max_tokens": 20},
        {"modes": "mean", "prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 8},
    ],
)
def test_the_checkpoints_settings_are_followed(bert, tmp_path, settings):
    folder = with_modules(bert, tmp_path, **settings)
    np.testing.assert_allclose(embed(folder, TEXTS), reference_vectors(folder, TEXTS), atol=1e-4)


def test_settings_in_the_older_layout_and_saved_on_windows_are_followed(bert, tmp_path):
    folder = with_modules(bert, tmp_path, "mean")
    older = {
        "1_Pooling/config.json": {
            "word_embedding_dimension": 32,
            "pooling_mode_max_tokens": True,
            "pooling_mode_cls_token": True,
        },
        "sentence_bert_config.json": {"max_seq_length": 30, "do_lower_case": True},
    }
    for name, content in older.items():
        (folder / name).write_text(json.dumps(content))
    expected = reference_vectors(folder, TEXTS)
    for name in [*older, "modules.json"]:
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_allclose(embed(folder, TEXTS), expected, atol=1e-4)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(4, 30))
def test_a_pair_is_cut_as_the_tokenizer_would_cut_it(first, second, room):
    tokenizer = byte_tokenizer().backend_tokenizer
    tokenizer.enable_truncation(room)
    tokens = tokenizer.encode("a" * first, "b" * second).tokens
    assert truncate_pair(first, second, room) == (tokens.count("a"), tokens.count("b"))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "swish"}, "'swish'"),
        ("config.json", {"intermediate_size": 50}, "intermediate.dense.weight has shape"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "lacks the tensor classifier.weight"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "Dense is not supported"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "gone"}], "gone/config.json"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(bert, tmp_path, name, change, named):
    path = with_modules(bert, tmp_path, "mean") / name
    edit_json(path, **change) if isinstance(change, dict) else path.write_text(json.dumps(change))
    with pytest.raises(BatonError, match=named):
        embed(tmp_path, ["a"])


def test_a_classifier_is_no_reranker(tmp_path):
    with pytest.raises(BatonError, match="several labels"):
        embed(tiny_encoder(tmp_path, "bert", scores=True, num_labels=3), ["a"])
