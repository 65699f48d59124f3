"""The routes /v1/completions, /v1/chat/completions and /v1/models, and their serializers."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from msgspec import UNSET, UnsetType
from msgspec.json import encode
from starlette.responses import Response

from baton.api.errors import error_event
from baton.api.http.endpoint import ApiRequest, Endpoints
from baton.api.http.streaming import EventStream, json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.openai import protocol
from baton.api.openai.protocol import ChatRequest, Completion, CompletionRequest, Model, Usage, token_logprobs
from baton.api.output.choice import ChoiceDelta, PositionLogprobs
from baton.api.output.processor import OutputProcessor

_MAX_INLINE_LOGPROBS = 256  # a response with logprobs for more tokens is serialized in a thread
_PLACEHOLDER = "\0"

_Request = ApiRequest[CompletionRequest | ChatRequest]
_Usage = Usage | UnsetType | None


class _Serializer:
    def __init__(self, output: OutputProcessor, id_prefix: str) -> None:
        self._id, self._pieces = f"{id_prefix}-{output.id}", output.model.pieces
        # Every chunk repeats the fingerprint, so it is cut to what tells versions of the weights apart.
        self._header = int(time.time()), output.model.card.name, output.prompts[0].job.fingerprint[:16]


class CompletionSerializer(_Serializer):
    def chunk(self, deltas: list[ChoiceDelta], usage: _Usage, first: bool = False) -> Completion:
        choices = [protocol.CompletionChoice(it.index, it.text, self._logprobs(it), it.finish) for it in deltas]
        return Completion(self._id, "text_completion", *self._header, choices, usage)

    response = chunk

    def _logprobs(self, delta: ChoiceDelta) -> protocol.CompletionLogprobs | None:
        if (logprobs := delta.logprobs) is None:
            return None
        return protocol.CompletionLogprobs(
            tokens=[self._pieces.label(each.chosen.token, each.chosen.piece) for each in logprobs],
            token_logprobs=[each.chosen.logprob if each.has_logprob else None for each in logprobs],
            top_logprobs=[self._top(each) if each.has_logprob else None for each in logprobs],
            text_offset=[each.offset for each in logprobs],
        )

    def _top(self, position: PositionLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for each in (*position.top, position.chosen):
            top.setdefault(self._pieces.label(each.token, each.piece), each.logprob)  # two tokens may decode alike
        return top


class ChatSerializer(_Serializer):
    def response(self, deltas: list[ChoiceDelta], usage: Usage) -> protocol.ChatCompletion:
        choices = [
            protocol.ChatChoice(it.index, protocol.AssistantMessage.of(it), self._logprobs(it), it.finish)
            for it in deltas
        ]
        return protocol.ChatCompletion(self._id, "chat.completion", *self._header, choices, usage)

    def chunk(self, deltas: list[ChoiceDelta], usage: _Usage, first: bool = False) -> protocol.ChatCompletionChunk:
        choices = [
            protocol.ChatChunkChoice(it.index, protocol.MessageDelta.of(it, first), self._logprobs(it), it.finish)
            for it in deltas
        ]
        return protocol.ChatCompletionChunk(self._id, "chat.completion.chunk", *self._header, choices, usage)

    def _logprobs(self, delta: ChoiceDelta) -> protocol.ChatLogprobs | None:
        return None if delta.logprobs is None else protocol.ChatLogprobs(token_logprobs(delta.logprobs, self._pieces))


routes = Endpoints()


@routes.add("/v1/completions", "Create a completion", CompletionRequest, Completion, Completion)
@routes.add(
    "/v1/chat/completions", "Complete a chat", ChatRequest, protocol.ChatCompletion, protocol.ChatCompletionChunk
)
async def create_completion(request: _Request) -> Response:
    if request.body.stream:
        return EventStream(_stream(request), error_event)
    return await request.reply(_full_response(request))


@routes.add("/v1/models", "List the model and its adapters", None, protocol.ModelList)
async def list_models(request: ApiRequest[RequestModel]) -> Response:
    return await request.reply(request.with_model(None, lambda model: protocol.ModelList("list", Model.all_of(model))))


@routes.add("/v1/models/{id:path}", "Describe the model or an adapter", None, Model)
async def retrieve_model(request: ApiRequest[RequestModel]) -> Response:
    name = request.scope["path_params"]["id"]
    model = await request.backend.model(name, metadata_only=True)
    model.named(name)  # raises, with the reason, if that name is not served
    return json_response(next(each for each in Model.all_of(model) if each.id == name))


async def _prepare(request: _Request) -> tuple[OutputProcessor, ChatSerializer | CompletionSerializer]:
    output = await request.with_model(request.body.model, partial(request.body.create_output, request.id))
    is_chat = isinstance(request.body, ChatRequest)
    return output, ChatSerializer(output, "chatcmpl") if is_chat else CompletionSerializer(output, "cmpl")


async def _full_response(request: _Request) -> bytes:
    output, serializer = await _prepare(request)
    choices = await output.collect(request.backend, request.arrived)
    return await _serialize(choices, lambda: encode(serializer.response(choices, Usage.of(output))))


async def _serialize(deltas: list[ChoiceDelta], serialize: Callable[[], bytes]) -> bytes:
    is_small = sum(len(delta.logprobs or ()) for delta in deltas) <= _MAX_INLINE_LOGPROBS
    return serialize() if is_small else await asyncio.to_thread(serialize)


async def _stream(request: _Request) -> AsyncGenerator[bytes, None]:
    output, serializer = await _prepare(request)
    include_usage = request.body.stream_options.include_usage

    def event(delta: ChoiceDelta, first: bool = False) -> bytes:
        return b"data: %b\n\n" % encode(serializer.chunk([delta], None if include_usage else UNSET, first))

    # A choice's plain chunks differ only in their text, so the JSON before and after the text is encoded once.
    templates: dict[int, list[bytes]] = {}
    async with aclosing(output.deltas(request.backend, request.arrived)) as deltas:
        async for delta in deltas:
            if delta is None:
                yield b""  # the request is admitted, so the status line can be sent
            elif not (template := templates.get(delta.index)):
                first = partial(event, delta, first=True)
                yield await _serialize([delta], first) if delta.logprobs else first()  # they may be a whole prompt's
                templates[delta.index] = event(ChoiceDelta(delta.index, _PLACEHOLDER)).rsplit(encode(_PLACEHOLDER), 1)
            elif delta.finish or delta.logprobs is not None or delta.reasoning or delta.calls:
                yield event(delta)
            else:
                yield encode(delta.text).join(template)
    if include_usage:
        yield b"data: %b\n\n" % encode(serializer.chunk([], Usage.of(output)))
    yield b"data: [DONE]\n\n"
