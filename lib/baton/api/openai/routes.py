"""OpenAI's dialect: /v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial

from msgspec import UNSET, Struct, UnsetType, structs
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import error_event
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.http.streaming import EventStream, json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.model import ServedModel
from baton.api.openai.replies import ChatCompletion, ChatCompletionChunk, ChatWords, Completion, CompletionWords, Usage
from baton.api.openai.requests import ChatRequest, CompletionRequest
from baton.api.output.choice import Delta
from baton.api.output.processor import OutputProcessor
from baton.api.pooling.limits import advertised_tokens
from baton.protocol.model_card import ModelTask

_WORD_INLINE_SCORES = 256  # tokens with scores, up to which a reply is put into words on the event loop
_MARK = "\0"

_Call = ApiRequest[CompletionRequest | ChatRequest]


class Model(Struct):
    """With the fields of Anthropic's list too, which has the same path."""

    id: str
    created: int
    max_model_len: int
    display_name: str
    created_at: datetime
    max_input_tokens: int
    tasks: tuple[ModelTask, ...]
    object: str = "model"
    type: str = "model"
    owned_by: str = "baton"
    lifecycle: str = "active"
    parent: str | UnsetType = UNSET  # of an adapter

    @classmethod
    def all_of(cls, model: ServedModel) -> list["Model"]:
        name, context = model.card.name, advertised_tokens(model)
        base = cls(
            name, model.created, context, name, datetime.fromtimestamp(model.created, UTC), context, model.card.tasks
        )
        adapters = (each for each, listed in model.adapters.items() if listed.digest)
        return [base, *(structs.replace(base, id=each, display_name=each, parent=name) for each in adapters)]


class ModelList(Struct):
    object: str
    data: list[Model]
    has_more: bool = False


async def _models(call: ApiRequest[RequestModel]) -> Response:
    return await call.reply(call.with_model(None, lambda model: ModelList("list", Model.all_of(model))))


async def _model(call: ApiRequest[RequestModel]) -> Response:
    name = call.path_params["id"]
    model = await call.backend.model(name, or_last=True)
    model.named(name)  # which says why, if it is not served
    return json_response(next(each for each in Model.all_of(model) if each.id == name))


async def _complete(call: _Call) -> Response:
    return EventStream(_events(call), error_event) if call.body.stream else await call.reply(_whole(call))


async def _begin(call: _Call) -> tuple[OutputProcessor, ChatWords | CompletionWords]:
    answer = await call.with_model(call.body.model, partial(call.body.answer, call.id))
    return answer, ChatWords(answer) if isinstance(call.body, ChatRequest) else CompletionWords(answer)


async def _whole(call: _Call) -> bytes:
    answer, words = await _begin(call)
    choices = await answer.whole(call.backend, call.arrived)
    return await _worded(choices, lambda: encode(words.whole(choices, Usage.of(answer))))


async def _worded(deltas: list[Delta], word: Callable[[], bytes]) -> bytes:
    few_scores = sum(len(delta.positions or ()) for delta in deltas) <= _WORD_INLINE_SCORES
    return word() if few_scores else await asyncio.to_thread(word)


async def _events(call: _Call) -> AsyncGenerator[bytes, None]:
    answer, words = await _begin(call)
    include_usage = call.body.stream_options.include_usage

    def event(delta: Delta, first: bool = False) -> bytes:
        return b"data: %b\n\n" % encode(words.chunk([delta], None if include_usage else UNSET, first))

    # Plain chunks in the middle of a choice differ only in their text, so what surrounds it is encoded once.
    surrounds: dict[int, list[bytes]] = {}
    async with aclosing(answer.deltas(call.backend, call.arrived)) as deltas:
        async for delta in deltas:
            if delta is None:
                yield b""  # admitted: the status line may go
            elif not (surround := surrounds.get(delta.index)):
                yield await _worded([delta], partial(event, delta, first=True))  # it may be a whole scored prompt
                surrounds[delta.index] = event(Delta(delta.index, _MARK)).rsplit(encode(_MARK), 1)
            elif delta.finish or delta.positions is not None or delta.reasoning or delta.calls:
                yield event(delta)
            else:
                yield encode(delta.text).join(surround)
    if include_usage:
        yield b"data: %b\n\n" % encode(words.chunk([], Usage.of(answer)))
    yield b"data: [DONE]\n\n"


OPENAI_ENDPOINTS = [
    Endpoint(
        path="/v1/chat/completions",
        summary="Answer a conversation",
        handle=_complete,
        body=ChatRequest,
        reply=ChatCompletion,
        event=ChatCompletionChunk,
    ),
    Endpoint(
        path="/v1/completions",
        summary="Continue one prompt or several",
        handle=_complete,
        body=CompletionRequest,
        reply=Completion,
        event=Completion,
    ),
    Endpoint(path="/v1/models", summary="List the served model", handle=_models, reply=ModelList),
    Endpoint(path="/v1/models/{id:path}", summary="Describe the model or an adapter", handle=_model, reply=Model),
]
