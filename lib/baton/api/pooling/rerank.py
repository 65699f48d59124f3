"""/v1/rerank and /v2/rerank, in the format that Cohere's and Jina's clients use."""

import math
from typing import Annotated, Any

from msgspec import UNSET, Struct, UnsetType
from pydantic import BaseModel, Field, PlainValidator
from starlette.responses import Response

from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.input.fields import MAX_BATCH_PROMPTS
from baton.api.model import ServedModel
from baton.api.pooling.base import InputUsage, PoolingRequest, run_pooling_jobs
from baton.protocol.job import Job


class TextDocument(BaseModel):
    text: str


def _texts(documents: Any) -> Any:
    if not isinstance(documents, list) or len(documents) > MAX_BATCH_PROMPTS:
        raise ValueError(f"must be a list of at most {MAX_BATCH_PROMPTS}")
    texts = [each.get("text") if isinstance(each, dict) else each for each in documents]
    if not all(isinstance(each, str) for each in texts):
        raise ValueError("each must be text, or an object with `text`. Images are not ranked")
    return texts


_Documents = Annotated[list[str | TextDocument], Field(min_length=1, max_length=MAX_BATCH_PROMPTS)]


class RerankRequest(PoolingRequest):
    unsupported = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,), "return_embeddings": (False,)}  # noqa: RUF012

    query: Annotated[str, Field(min_length=1)]
    documents: Annotated[list[str], PlainValidator(_texts, json_schema_input_type=_Documents)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None

    def jobs(self, model: ServedModel) -> tuple[ServedModel, list[Job]]:
        tokenizer = model.pooling_tokenizer("rerank")
        pairs = tokenizer.pairs(self.query, self.documents, self.max_tokens_per_doc, self.truncate_prompt_tokens)
        return model, self.pack(model, pairs, "documents")


class Document(Struct):
    text: str


class RerankResult(Struct):
    index: int
    relevance_score: float
    document: Document | UnsetType = UNSET


class RerankResponse(Struct):
    id: str
    model: str
    results: list[RerankResult]  # the most relevant first
    usage: InputUsage


async def _ranking(request: ApiRequest[RerankRequest]) -> RerankResponse:
    body = request.body
    model, jobs = await request.with_model(body.model, body.jobs)
    logits = [vector[0] for vector in await run_pooling_jobs(request, jobs)]
    sigmoid = model.pooling_tokenizer("rerank").settings.sigmoid
    results = [
        RerankResult(
            index,
            (1 + math.tanh(logits[index] / 2)) / 2 if sigmoid else logits[index],
            Document(body.documents[index]) if body.return_documents else UNSET,
        )
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: body.top_n]
    ]
    return RerankResponse(request.id, model.card.name, results, InputUsage.of(jobs))


routes = Endpoints()


@routes.add("/v2/rerank", "Rank documents by relevance to a query", RerankRequest, RerankResponse)
@routes.add("/v1/rerank", "Rank documents by relevance to a query", RerankRequest, RerankResponse)
async def rerank(request: ApiRequest[RerankRequest]) -> Response:
    return await request.reply(_ranking(request))
