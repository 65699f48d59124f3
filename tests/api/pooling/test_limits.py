"""An embedding or a relevance score covers the whole text, unless the request asks for truncation."""

import json

import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError

from baton.api.model import ServedModel
from baton.api.pooling.rerank import RerankRequest
from baton.config.settings import WorkerSettings
from baton.engine.encoders.loader import EncoderLoader
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import RequestError
from tests.pool.api.test_retrieval import post
from tests.support.folders import from_hub
from tests.support.pool import Server, fetch
from tests.support.retrieval import EMBEDDER, tiny_encoder
from tests.support.steps import one_thread  # noqa: F401

WORDS = " ".join(["word"] * 400)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("serve", tmp_path_factory.mktemp("logs"), forked=True, model=from_hub(EMBEDDER)) as server:
        yield server.wait_until_ready()


def error(server, path, **body):
    status, reply = post(server, path, **body)
    assert status == 400, reply.get("usage")
    return reply["error"]


def embedded(server, **body):
    status, reply = post(server, "/v1/embeddings", **body)
    assert status == 200, reply
    return reply["data"][0]["embedding"], reply["usage"]["prompt_tokens"]


def test_a_text_over_the_limit_is_rejected(server):
    refusal = error(server, "/v1/embeddings", input=["short", WORDS])
    assert (refusal["code"], refusal["param"]) == ("context_length_exceeded", "input")
    assert all(part in refusal["message"] for part in ("256 tokens", "input[1]", "truncate_prompt_tokens"))


def test_the_advertised_limit_is_the_real_one(server):
    (listed,) = json.loads(fetch(server.url + "/v1/models")[1])["data"]
    assert listed["max_model_len"] == listed["max_input_tokens"] == 256
    assert post(server, "/tokenize", prompt="a")[1]["max_model_len"] == 256
    assert embedded(server, input="word " * 254)[1] == 256
    assert error(server, "/v1/embeddings", input="word " * 255)


def test_truncation_keeps_the_special_tokens(server):
    ids = post(server, "/tokenize", prompt=WORDS)[1]["tokens"]
    for asked, kept in [(-1, 256), (10, 10)]:
        whole = embedded(server, input="word " * (kept - 2))
        assert embedded(server, input=WORDS, truncate_prompt_tokens=asked) == whole
        assert embedded(server, input_ids=ids, truncate_prompt_tokens=asked) == whole
    assert embedded(server, input="word", truncate_prompt_tokens=512)[1] == 3
    for asked in (512, 2, 0, -2):
        assert "truncate_prompt_tokens" in str(
            error(server, "/v1/embeddings", input=WORDS, truncate_prompt_tokens=asked)
        )


def test_langchains_token_ids_are_rejected_with_the_setting_that_sends_text(server, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}  # OpenAI's own vocabulary would have to be downloaded
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: encoding)
    options = {"model": "model", "base_url": server.url + "/v1", "api_key": "none"}
    with pytest.raises(BadRequestError, match=r"check_embedding_ctx_length=False.*input_ids"):
        OpenAIEmbeddings(**options).embed_query("A text")
    vector = OpenAIEmbeddings(**options, check_embedding_ctx_length=False).embed_query("A text")
    assert vector == pytest.approx(embedded(server, input="A text")[0])


@pytest.mark.parametrize("body", [{}, {"input": "a", "input_ids": [5]}, {"input_ids": ["a"]}, {"input_ids": []}])
def test_one_of_text_and_ids_is_needed(server, body):
    assert "input_ids" in str(error(server, "/v1/embeddings", **body))


def test_a_pair_is_truncated_only_as_far_as_requested(tmp_path):
    folder = tiny_encoder(tmp_path, "bert", scores=True)
    model = ServedModel(EncoderLoader(WorkerSettings(model=str(folder), threads=1), read_checkpoint(folder)).card)

    def lengths(**fields):
        request = RerankRequest.model_validate({"query": "q" * 10, "documents": ["d", "d" * 188]} | fields)
        return [each.length for job in request.jobs(model)[1] for each in job.inputs]

    with pytest.raises(RequestError, match=r"200 tokens, and documents\[1\] with the query has more"):
        lengths()
    with pytest.raises(RequestError, match=r"documents\[0\]"):
        lengths(query="q" * 300, max_tokens_per_doc=1)
    assert lengths(max_tokens_per_doc=187) == lengths(truncate_prompt_tokens=-1) == [14, 200]
    assert lengths(truncate_prompt_tokens=50) == [14, 50]
