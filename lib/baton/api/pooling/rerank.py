"""Reranking, as the clients of Cohere and Jina ask for it."""

import math
from typing import Annotated, Any

from msgspec import UNSET, Struct, UnsetType
from pydantic import BaseModel, Field, PlainValidator, model_validator
from starlette.responses import Response

from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.input.fields import Harmless, refuse_unsupported
from baton.api.input.sampling_options import Int64, RequestModel
from baton.api.model import ServedModel
from baton.api.pooling.embeddings import MAX_TEXTS, InputUsage, Truncation
from baton.api.pooling.vectors import vectors_of
from baton.protocol.job import Job

_UNSUPPORTED: Harmless = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "return_embeddings": (False,)}


class TextDocument(BaseModel):
    text: str


def _texts(documents: Any) -> Any:
    if not isinstance(documents, list) or len(documents) > MAX_TEXTS:
        raise ValueError(f"must be a list of at most {MAX_TEXTS}")
    texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("each must be text, or an object with `text`. Images are not ranked")
    return texts


_Documents = Annotated[list[str | TextDocument], Field(min_length=1, max_length=MAX_TEXTS)]


class RerankRequest(RequestModel):
    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str], PlainValidator(_texts, json_schema_input_type=_Documents)]
    model: str | None = None
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    truncate_prompt_tokens: Truncation = None
    priority: Int64 = 0

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(fields, _UNSUPPORTED)
        return fields

    def jobs(self, model: ServedModel) -> tuple[ServedModel, list[Job]]:
        reader = model.reader("rerank")
        pairs = reader.pairs(self.query, self.documents, self.max_tokens_per_doc, self.truncate_prompt_tokens)
        jobs = reader.jobs(pairs, "documents")
        for job in jobs:
            job.priority = self.priority
        return model, jobs


class Document(Struct):
    text: str


class Ranked(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class Ranking(Struct):
    id: str
    model: str
    results: list[Ranked]  # the most relevant first
    usage: InputUsage


async def _ranking(call: ApiRequest[RerankRequest]) -> Ranking:
    body = call.body
    model, jobs = await call.with_model(body.model, body.jobs)
    logits, sigmoid = [vector[0] for vector in await vectors_of(call, jobs)], model.reader("rerank").settings.sigmoid
    results = [
        Ranked(
            index,
            (1 + math.tanh(logits[index] / 2)) / 2 if sigmoid else logits[index],
            Document(body.documents[index]) if body.return_documents else UNSET,
        )
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    ]
    return Ranking(call.id, model.card.name, results, InputUsage.of(jobs))


async def _rerank(call: ApiRequest[RerankRequest]) -> Response:
    return await call.reply(_ranking(call))


RERANK_ENDPOINTS = [
    Endpoint(path=path, summary="Order documents by a query", handle=_rerank, body=RerankRequest, reply=Ranking)
    for path in ("/v1/rerank", "/v2/rerank")
]
