"""OpenAI's dialect: /v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from baton.api.answer import Answer
from baton.api.backend import Backend
from baton.api.body import read_body
from baton.api.errors import error_event
from baton.api.model import ServedModel
from baton.api.openai_requests import ChatRequest, CompletionRequest
from baton.api.streaming import EventStream, while_connected
from baton.core.errors import RequestError

Json = dict[str, Any]

_TOKENISE_INLINE_BYTES = 2 << 10  # up to here, tokenising holds the event loop for about as long as a thread would


class _Completion:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, body_bytes: int) -> None:
        self.request = request
        self.body_bytes = body_bytes

    def answer(self, model: ServedModel) -> Answer:
        prompt = self.request.prompt
        ids = model.encode_text(prompt) if isinstance(prompt, str) else prompt
        return Answer(model, model.job(ids, self.request.options(), "prompt"), self.request.stop, continues_prompt=True)

    def whole(self, text: str, finish: str | None) -> Json:
        return {"index": 0, "text": text, "logprobs": None, "finish_reason": finish}

    def delta(self, text: str, finish: str | None, first: bool) -> Json:
        return self.whole(text, finish)


class _Chat:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, body_bytes: int) -> None:
        self.request = request
        self.body_bytes = body_bytes

    def answer(self, model: ServedModel) -> Answer:
        request = self.request
        ids = model.encode_chat([each.for_template() for each in request.messages])
        return Answer(model, model.job(ids, request.options(), "messages"), request.stop, continues_prompt=False)

    def whole(self, text: str, finish: str | None) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        return {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}

    def delta(self, text: str, finish: str | None, first: bool) -> Json:
        # The role rides with the first token: a chunk of its own would pass for that token with whoever times it.
        delta = {"role": "assistant", "content": text} if first else {"content": text}
        return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}


_Route = _Completion | _Chat


async def _answer(backend: Backend, route: _Route) -> Answer:
    model, name = await backend.model(), route.request.model
    if name not in (None, model.card.name):
        message = f"The model {name!r:.200} does not exist. This server has {model.card.name!r}."
        raise RequestError("model_not_found", message, "model")
    if route.body_bytes <= _TOKENISE_INLINE_BYTES:
        return route.answer(model)
    return await asyncio.to_thread(route.answer, model)


def _heading(route: _Route, answer: Answer, kind: str) -> Json:
    name = answer.model.card.name
    return {"id": f"{route.id_prefix}-{answer.job.id}", "object": kind, "created": int(time.time()), "model": name}


def _usage(answer: Answer) -> Json:
    return {
        "prompt_tokens": len(answer.job.prompt),
        "completion_tokens": answer.completion_tokens,
        "total_tokens": len(answer.job.prompt) + answer.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }


async def _whole(backend: Backend, route: _Route) -> Json:
    answer = await _answer(backend, route)
    async with aclosing(answer.deltas(backend)) as deltas:
        text = "".join([delta async for delta in deltas if delta])
    choices = [route.whole(text, answer.finish)]
    return _heading(route, answer, route.whole_object) | {"choices": choices, "usage": _usage(answer)}


async def _events(backend: Backend, route: _Route) -> AsyncGenerator[bytes, None]:
    answer = await _answer(backend, route)
    include_usage = route.request.stream_options.include_usage
    heading = _heading(route, answer, route.chunk_object)
    before = b'data: %b,"choices":[' % encode(heading)[:-1]
    after = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"
    # Chunks in the middle of an answer differ only in their text, so the rest is encoded once.
    left, right = (before + encode(route.delta("\0", None, first=False)) + after).rsplit(encode("\0"), 1)
    first = True
    async with aclosing(answer.deltas(backend)) as deltas:
        async for text in deltas:
            if text is None:
                yield b""  # admitted: the status line may go
            elif first or answer.finish:
                yield before + encode(route.delta(text, answer.finish, first)) + after
                first = False
            else:
                yield left + encode(text) + right
    if include_usage:
        yield b"data: %b\n\n" % encode(heading | {"choices": [], "usage": _usage(answer)})
    yield b"data: [DONE]\n\n"


def _describe(model: ServedModel) -> Json:
    card = model.card
    return {
        "id": card.name,
        "object": "model",
        "created": model.created,
        "owned_by": "baton",
        "max_model_len": card.context_tokens,
    }


def _json(content: Json | None) -> Response:
    return Response(encode(content), media_type="application/json")


def add_openai_routes(app: FastAPI, backend: Backend) -> None:
    async def respond(request: Request, route: _Route) -> Response:
        if route.request.stream:
            return EventStream(_events(backend, route), error_event)
        return _json(await while_connected(request.receive, _whole(backend, route)))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [_describe(await backend.model())]})

    async def completions(request: Request) -> Response:
        return await respond(request, _Completion(*await read_body(request, CompletionRequest)))

    async def chat_completions(request: Request) -> Response:
        return await respond(request, _Chat(*await read_body(request, ChatRequest)))

    # As Starlette's plain routes: FastAPI's own would look for dependencies to inject, before every first token.
    app.add_route("/v1/completions", completions, ["POST"])
    app.add_route("/v1/chat/completions", chat_completions, ["POST"])
