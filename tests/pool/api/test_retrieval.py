"""Embeddings and reranking on real pools, against sentence-transformers."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.calls import Call, in_thread
from tests.support.checkpoints import tiny_checkpoint
from tests.support.folders import edit_json, from_hub
from tests.support.pool import eventually, fetch, prompt
from tests.support.retrieval import (
    EMBEDDER,
    RERANKER,
    reference_scores,
    reference_vectors,
    texts,
    tiny_encoder,
    with_modules,
)
from tests.support.up import baton_up

TEXTS = texts(1, 5, 400, 12, 3, 80, 40)
CUT = {"truncate_prompt_tokens": -1}  # as the library does unasked


def embed(server, inputs, **fields):
    reply = server.client.embeddings.create(model="model", input=inputs, extra_body=CUT, **fields)
    return np.array([each.embedding for each in reply.data])


def post(server, path, **body):
    status, text = fetch(server.url + path, body)
    return status, json.loads(text)


def refusal(server, path, **body):
    status, reply = post(server, path, **body)
    assert status == 400
    return reply["error"]["message"]


def test_minilm_equals_the_library_in_every_form(lab):
    pool, expected = lab.pool(model=EMBEDDER), reference_vectors(from_hub(EMBEDDER), TEXTS)
    router, tokens = pool.router, post(pool.router, "/tokenize", prompt=TEXTS[1])[1]["tokens"]
    for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
        np.testing.assert_allclose(embed(router, TEXTS, **form), expected, atol=1e-4)
    for one in ({"input": TEXTS[1]}, {"input_ids": tokens}, {"input_ids": [tokens]}):
        (found,) = post(router, "/v1/embeddings", **one)[1]["data"]
        np.testing.assert_allclose(found["embedding"], expected[1], atol=1e-4)
    short = expected[:, :64] / np.linalg.norm(expected[:, :64], axis=1, keepdims=True)
    np.testing.assert_allclose(embed(router, TEXTS, dimensions=64), short, atol=1e-4)
    assert post(router, "/v1/embeddings", input=TEXTS[1:3], **CUT)[1]["usage"]["prompt_tokens"] == len(tokens) + 256

    assert "have 384" in refusal(router, "/v1/embeddings", input="a", dimensions=385)
    assert "is 256 tokens" in refusal(router, "/v1/embeddings", input_ids=[5] * 257)
    assert "from 0 to 30521" in refusal(router, "/v1/embeddings", input_ids=[100_000])
    assert "Images" in refusal(router, "/v1/embeddings", input=[{"image": "AAAA"}])
    assert "cannot rerank" in refusal(router, "/v1/rerank", query="a", documents=["b"])
    for path, body in {
        "/v1/completions": {"prompt": "a"},
        "/v1/messages": {"messages": [{"role": "user", "content": "a"}]},
    }.items():
        assert "cannot generate text. It can make embeddings" in refusal(router, path, **body)
    assert "Loaded" not in pool.prefill.log() and not pool.prefill.computed() and not pool.decode.pages("free")


@pytest.mark.slow
def test_the_cross_encoder_equals_the_library(lab):
    server, query = lab.server("serve", model=RERANKER), "Why is the sky blue?"
    documents = [*TEXTS, "", "Air scatters blue light more than red light."]
    for asked in (query, texts(700)[0]):
        expected = reference_scores(from_hub(RERANKER), asked, documents)
        results = post(server, "/v1/rerank", query=asked, documents=documents, **CUT)[1]["results"]
        assert [each["index"] for each in results] == np.argsort(-expected).tolist()
        assert [each["relevance_score"] for each in results] == pytest.approx(sorted(expected)[::-1], abs=1e-4)
        assert all(each["document"] == {"text": documents[each["index"]]} for each in results)
    body = {"query": query, "documents": [{"text": "one two"}, {"text": "one two three"}], "max_tokens_per_doc": 2}
    first, second = post(server, "/v2/rerank", **body, return_documents=False)[1]["results"]
    assert first["relevance_score"] == pytest.approx(second["relevance_score"], abs=1e-5) and "document" not in first
    assert len(post(server, "/v1/rerank", **body, top_n=1)[1]["results"]) == 1
    assert "cannot make embeddings. It can rerank" in refusal(server, "/v1/embeddings", input="a")


@pytest.mark.parametrize("headless", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_decoder_embeds_in_chunks_beside_its_streams_and_keeps_no_kv(lab, tmp_path, headless):
    source = tiny_checkpoint(tmp_path / "source", "qwen3")
    (source / "chat_template.jinja").unlink()
    edit_json(source / "tokenizer_config.json", pad_token="<|endoftext|>")
    folder = with_modules(
        source, tmp_path / "embedder", ["lasttoken", "mean", "max", "weightedmean", "cls"], max_tokens=300
    )
    expected = reference_vectors(folder, TEXTS)
    if not headless:
        for name in ("config.json", "model.safetensors"):
            shutil.copy(source / name, folder)
    pool = lab.pool(model=folder, max_batch_tokens=50, decode={"tensor_parallel": 1 + headless})
    np.testing.assert_allclose(embed(pool.router, TEXTS), expected, atol=1e-4)
    pool.wait_until_clean()
    assert not pool.decode.pages("cached") and not pool.prefill.computed()
    if headless:
        Call(pool.router, [5, 6], 4).assert_refused(400, "invalid_request")
        return
    alone, beside = (Call(pool.router, prompt(40, 0), 100).wait(), Call(pool.router, prompt(40, 0), 100))
    np.testing.assert_allclose(embed(pool.router, TEXTS), expected, atol=1e-4)
    assert beside.wait().chunks == alone.chunks


@pytest.mark.slow
def test_a_batch_outlives_a_worker_by_way_of_the_shared_queue(lab, tmp_path, redis):
    folder, many = tiny_encoder(tmp_path / "bert", "bert"), texts(*range(20, 60)) * 50
    pool = lab.pool(model=folder, decode=[{}, {}], router={"shared_queue": True, "redis_url": redis.url})
    vectors = in_thread(embed, pool.router, many)
    eventually(pool.decodes[0].computed, interval=0.005)
    pool.decodes[0].stop()
    np.testing.assert_allclose(vectors.result(), np.tile(reference_vectors(folder, many[:40]), (50, 1)), atol=1e-4)
    assert pool.decodes[1].computed() and pool.router.metric("baton_shared_queue_taken_total")


@pytest.mark.slow
def test_up_starts_no_prefill_worker_for_an_encoder_and_prints_a_command_that_works(tmp_path):
    with baton_up(tmp_path, tiny_encoder(tmp_path / "bert", "bert")) as up:
        up.wait_for('"input": ')
        assert [each["role"] for each in json.loads(fetch(up.url + "/workers")[1])] == ["decode"]
        command = up.log()[up.log().index("  curl") :].partition("\n\n")[0]
        assert len(json.loads(subprocess.check_output(command, shell=True))["data"][0]["embedding"]) == 32
