"""OpenAI's /v1/embeddings."""

import asyncio
import base64
import math
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from msgspec import Raw, Struct
from msgspec.json import encode
from pydantic import Field, PlainValidator, model_validator
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.input.fields import refuse_unsupported
from baton.api.input.sampling_options import Int64, RequestModel, TokenId
from baton.api.input.token_ids import is_id_list
from baton.api.model import ServedModel
from baton.api.pooling.inputs import InputLocation
from baton.api.pooling.settings import PoolingSettings
from baton.api.pooling.vectors import vectors_of
from baton.protocol.job import Job

MAX_TEXTS = 2048
_WORD_INLINE_VALUES = 8192
_UNSUPPORTED = ("messages", "image_data")

_worder = ThreadPoolExecutor(1, "embeddings")  # so that only one large reply is being built at a time

_Ids = Annotated[list[TokenId], Field(min_length=1)]
_Texts = str | Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS)]
_IdLists = _Ids | Annotated[list[_Ids], Field(min_length=1, max_length=MAX_TEXTS)]
Truncation = Literal[-1] | Annotated[int, Field(ge=1)] | None


def _as_batch(given: Any) -> list[Any]:
    inputs = given if isinstance(given, list) and given and type(given[0]) is not int else [given]
    if len(inputs) > MAX_TEXTS:
        raise ValueError(f"a batch may have at most {MAX_TEXTS} inputs")
    return inputs


def _texts(given: Any) -> list[Any]:
    """Clients put the ids of OpenAI's tokenizer here, which mean other text to any other model."""
    if any(map(is_id_list, inputs := _as_batch(given))):
        raise ValueError(
            "must be text. Token ids here are usually OpenAI's, which are not this model's. With LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False. This model's own ids go in input_ids"
        )
    if not all(isinstance(each, str) for each in inputs):
        raise ValueError("must be text, or a list of texts. Images are not embedded")
    return inputs


def _id_lists(given: Any) -> list[Any]:
    if not all(map(is_id_list, inputs := _as_batch(given))):
        raise ValueError("must be a list of token ids, or a list of those")
    return inputs


class EmbeddingRequest(RequestModel):
    input: Annotated[list[str], PlainValidator(_texts, json_schema_input_type=_Texts)] | None = None
    input_ids: Annotated[list[list[int]], PlainValidator(_id_lists, json_schema_input_type=_IdLists)] | None = None
    truncate_prompt_tokens: Truncation = None
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    priority: Int64 = 0

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(fields, dict.fromkeys(_UNSUPPORTED, ()))
        return fields

    def jobs(self, model: ServedModel) -> tuple[ServedModel, list[Job]]:
        reader, truncate = model.reader("embed"), self.truncate_prompt_tokens
        if self.input and not self.input_ids:
            inputs = (reader.text(each, truncate, InputLocation("input", at)) for at, each in enumerate(self.input))
        elif self.input_ids and not self.input:
            inputs = (
                reader.ids(each, truncate, InputLocation("input_ids", at)) for at, each in enumerate(self.input_ids)
            )
        else:
            raise invalid("input", "give either it or input_ids")
        jobs = reader.jobs(inputs, "input" if self.input else "input_ids")
        for job in jobs:
            job.adapter, job.priority = model.adapter, self.priority
        return model, jobs

    def worded(self, vector: "array[float]", settings: PoolingSettings) -> list[float] | str:
        if self.dimensions and self.dimensions > (most := min(len(vector), settings.dimensions or len(vector))):
            raise invalid("dimensions", f"this model's embeddings have {most}")
        values = vector[: self.dimensions].tolist()
        if settings.normalised:
            scale = 1 / max(math.hypot(*values), 1e-12)
            values = [value * scale for value in values]
        values = values[: settings.dimensions]
        return values if self.encoding_format == "float" else base64.b64encode(array("f", values)).decode()


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class InputUsage(Struct):
    prompt_tokens: int
    total_tokens: int

    @classmethod
    def of(cls, jobs: list[Job]) -> "InputUsage":
        return cls(tokens := sum(len(job.prompt) for job in jobs), tokens)


class EmbeddingList(Struct):
    model: str
    data: list[Embedding]
    usage: InputUsage
    object: Literal["list"] = "list"


async def _embeddings(call: ApiRequest[EmbeddingRequest]) -> bytes:
    model, jobs = await call.with_model(call.body.model, call.body.jobs)
    vectors, settings = await vectors_of(call, jobs), model.reader("embed").settings

    def word() -> bytes:
        # Each is encoded at once, since Python's floats take eight times the memory of the vector.
        embeddings = (Embedding(index, call.body.worded(vector, settings)) for index, vector in enumerate(vectors))
        data: list[Any] = [Raw(encode(each)) for each in embeddings]
        return encode(EmbeddingList(model.card.name, data, InputUsage.of(jobs)))

    if sum(map(len, vectors)) <= _WORD_INLINE_VALUES:
        return word()
    return await asyncio.get_running_loop().run_in_executor(_worder, word)


async def _embed(call: ApiRequest[EmbeddingRequest]) -> Response:
    return await call.reply(_embeddings(call))


EMBEDDING_ENDPOINTS = [
    Endpoint(
        path="/v1/embeddings",
        summary="Turn texts into vectors",
        handle=_embed,
        body=EmbeddingRequest,
        reply=EmbeddingList,
    )
]
