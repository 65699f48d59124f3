"""OpenAI's /v1/embeddings."""

import asyncio
import base64
import math
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

from msgspec import Raw, Struct
from msgspec.json import encode
from pydantic import Field, PlainValidator
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.input.fields import TextBatch, TokenIdBatch, is_id_list, prompt_list, token_id_lists
from baton.api.model import ServedModel
from baton.api.pooling.base import InputUsage, PoolingRequest, run_pooling_jobs
from baton.api.pooling.settings import PoolingSettings
from baton.protocol.job import Job

_MAX_INLINE_VALUES = 8192  # a response with more is serialized in a thread
_TOKEN_ID_LISTS = PlainValidator(token_id_lists, json_schema_input_type=TokenIdBatch)
_serializer_pool = ThreadPoolExecutor(1, "embeddings")  # so that only one large response is built at a time


def _texts(value: Any) -> list[Any]:
    """Token ids are rejected here: clients send the ids of OpenAI's tokenizer, which mean nothing to other models."""
    if any(map(is_id_list, inputs := prompt_list(value))):
        raise ValueError(
            "must be text. Token ids here are usually OpenAI's, which are not this model's. With LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False. This model's own ids go in input_ids"
        )
    if not all(isinstance(each, str) for each in inputs):
        raise ValueError("must be text, or a list of texts. Images are not embedded")
    return inputs


class EmbeddingRequest(PoolingRequest):
    unsupported = dict.fromkeys(["messages", "image_data"], ())

    input: Annotated[list[str], PlainValidator(_texts, json_schema_input_type=TextBatch)] | None = None
    input_ids: Annotated[list[list[int]], _TOKEN_ID_LISTS] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None

    def jobs(self, model: ServedModel) -> tuple[ServedModel, list[Job]]:
        tokenizer, truncate = model.pooling_tokenizer("embed"), self.truncate_prompt_tokens
        if bool(self.input) == bool(self.input_ids):
            raise invalid("input", "give either input or input_ids")
        param = "input" if self.input else "input_ids"
        inputs: Sequence[str | list[int]] = getattr(self, param)
        encoded = (tokenizer.single(each, truncate, param, at) for at, each in enumerate(inputs))
        return model, self.pack(model, encoded, param)

    def format_vector(self, vector: "array[float]", settings: PoolingSettings) -> list[float] | str:
        if self.dimensions and self.dimensions > (size := min(len(vector), settings.dimensions or len(vector))):
            raise invalid("dimensions", f"this model's embeddings have {size}")
        values = vector[: self.dimensions].tolist()
        if settings.normalized:
            scale = 1 / max(math.hypot(*values), 1e-12)
            values = [value * scale for value in values]
        values = values[: settings.dimensions]
        return values if self.encoding_format == "float" else base64.b64encode(array("f", values)).decode()


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class EmbeddingList(Struct):
    model: str
    data: list[Embedding]
    usage: InputUsage
    object: Literal["list"] = "list"


async def _embeddings(request: ApiRequest[EmbeddingRequest]) -> bytes:
    model, jobs = await request.with_model(request.body.model, request.body.jobs)
    vectors, settings = await run_pooling_jobs(request, jobs), model.pooling_tokenizer("embed").settings

    def serialize() -> bytes:
        # Each vector is encoded right away, since Python floats take eight times its memory.
        embeddings = (
            Embedding(index, request.body.format_vector(vector, settings)) for index, vector in enumerate(vectors)
        )
        data: list[Any] = [Raw(encode(each)) for each in embeddings]
        return encode(EmbeddingList(model.card.name, data, InputUsage.of(jobs)))

    if sum(map(len, vectors)) <= _MAX_INLINE_VALUES:
        return serialize()
    return await asyncio.get_running_loop().run_in_executor(_serializer_pool, serialize)


routes = Endpoints()


@routes.add("/v1/embeddings", "Create embeddings", EmbeddingRequest, EmbeddingList)
async def create_embeddings(request: ApiRequest[EmbeddingRequest]) -> Response:
    return await request.reply(_embeddings(request))
