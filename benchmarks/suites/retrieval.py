"""The suite `retrieval`: a served embedder and reranker, against sentence-transformers in this very process."""

import base64
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from baton.utils.cgroups import cpu_limit
from baton.utils.errors import BatonError
from benchmarks.harness import servers
from benchmarks.loadgen.client import Client
from benchmarks.reporting.results import Samples, progress

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS, QUERY = 512, "How is an exception handled?"
_CUT = {"truncate_prompt_tokens": -1}  # as the library cuts a long paragraph
NOTE = (
    f"{EMBEDDER} and {RERANKER} in float32, on {TEXTS} paragraphs of Python's language reference. The library gets "
    "them in one call, which sorts them into batches of 32, and `baton serve` in one request. The order is mirrored."
)


async def measure(repeats: int) -> Samples:
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(int(cpu_limit()))
    paragraphs = sorted({each.strip() for each in "\n\n".join(topics.values()).split("\n\n")} - {""})
    texts = random.Random(0).sample(paragraphs, TEXTS)
    embedder, reranker = SentenceTransformer(EMBEDDER), CrossEncoder(RERANKER)

    async def embed(client: Client, some: list[str]) -> Any:
        reply = await _post(client, "/v1/embeddings", input=some, encoding_format="base64")
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in reply["data"]]

    async def rerank(client: Client, some: list[str]) -> Any:
        reply = await _post(client, "/v1/rerank", query=QUERY, documents=some, return_documents=False)
        return [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]

    def score(some: list[str]) -> Any:
        return reranker.predict([(QUERY, each) for each in some])

    embedded = await _compare("embeddings", EMBEDDER, embed, embedder.encode, texts, repeats)
    return embedded | await _compare("reranking", RERANKER, rerank, score, texts, repeats)


async def _compare(
    name: str,
    model: str,
    ours: Callable[[Client, list[str]], Awaitable[Any]],
    theirs: Callable[[list[str]], Any],
    texts: list[str],
    repeats: int,
) -> Samples:
    samples = defaultdict(list)
    async with servers.serve(model) as server:
        if np.abs(np.array(await ours(server.client, texts[:64])) - theirs(texts[:64])).max() > 1e-3:
            raise BatonError(f"The served {model} and the library give different results")
        for repeat in range(repeats):
            progress(f"{name.capitalize()}, {repeat + 1} of {repeats}")
            rates = {}
            for side in ("served", "library")[:: -1 if repeat % 2 else 1]:
                began = time.perf_counter()
                _ = await ours(server.client, texts) if side == "served" else theirs(texts)
                rates[side] = len(texts) / (time.perf_counter() - began)
                samples[name, f"{side}_texts_s"].append(rates[side])
            samples[name, "speedup"].append(rates["served"] / rates["library"])
    return dict(samples)


async def _post(client: Client, route: str, **body: object) -> Any:
    async with client.http.post(client.url + route, json=body | _CUT, raise_for_status=True) as reply:
        return await reply.json()
