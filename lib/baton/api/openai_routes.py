"""OpenAI's dialect: /v1/models, /v1/completions and /v1/chat/completions."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import FastAPI
from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import Response

from baton.api.answer import Answer
from baton.api.backend import Backend
from baton.api.body import read_body
from baton.api.choice import Delta
from baton.api.errors import error_event
from baton.api.model import ServedModel
from baton.api.openai_replies import ChatReplies, CompletionReplies, Json, Replies, usage
from baton.api.openai_requests import ChatRequest, CompletionRequest
from baton.api.streaming import EventStream, while_connected
from baton.core.errors import RequestError

_TOKENISE_INLINE_BYTES = 2 << 10  # up to here, tokenising holds the event loop for about as long as a thread would

_Body = CompletionRequest | ChatRequest


async def _answer(backend: Backend, body: _Body, size: int) -> tuple[Answer, Replies]:
    model = await backend.model()
    if body.model not in (None, model.card.name):
        message = f"The model {body.model!r:.200} does not exist. This server has {model.card.name!r}."
        raise RequestError("model_not_found", message, "model")
    answer = body.answer(model) if size <= _TOKENISE_INLINE_BYTES else await asyncio.to_thread(body.answer, model)
    return answer, (ChatReplies if isinstance(body, ChatRequest) else CompletionReplies)(model.pieces)


def _heading(replies: Replies, answer: Answer, kind: str) -> Json:
    name = answer.model.card.name
    return {"id": f"{replies.id_prefix}-{answer.id}", "object": kind, "created": int(time.time()), "model": name}


async def _whole(backend: Backend, body: _Body, size: int, arrived: float) -> Json:
    answer, replies = await _answer(backend, body, size)
    choices = [replies.whole(choice) for choice in await answer.whole(backend, arrived)]
    return _heading(replies, answer, replies.whole_object) | {"choices": choices, "usage": usage(answer)}


async def _events(backend: Backend, body: _Body, size: int, arrived: float) -> AsyncGenerator[bytes, None]:
    answer, replies = await _answer(backend, body, size)
    include_usage = body.stream_options.include_usage
    heading = _heading(replies, answer, replies.chunk_object)
    before = b'data: %b,"choices":[' % encode(heading)[:-1]
    after = b'],"usage":null}\n\n' if include_usage else b"]}\n\n"
    # Plain chunks in the middle of a choice differ only in their text, so what surrounds it is encoded once.
    surrounds: dict[int, list[bytes]] = {}
    async with aclosing(answer.deltas(backend, arrived)) as deltas:
        async for delta in deltas:
            if delta is None:
                yield b""  # admitted: the status line may go
            elif (surround := surrounds.get(delta.index)) and not delta.finish and delta.positions is None:
                yield encode(delta.text).join(surround)
            else:
                yield before + encode(replies.chunk(delta, first=not surround)) + after
                if not surround:
                    sample = before + encode(replies.chunk(Delta(delta.index, "\0"), first=False)) + after
                    surrounds[delta.index] = sample.rsplit(encode("\0"), 1)
    if include_usage:
        yield b"data: %b\n\n" % encode(heading | {"choices": [], "usage": usage(answer)})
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
    async def respond(request: Request, schema: type[_Body]) -> Response:
        body, size = await read_body(request, schema)
        arrived = time.monotonic()
        if body.stream:
            return EventStream(_events(backend, body, size, arrived), error_event)
        return _json(await while_connected(request.receive, _whole(backend, body, size, arrived)))

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [_describe(await backend.model())]})

    async def completions(request: Request) -> Response:
        return await respond(request, CompletionRequest)

    async def chat_completions(request: Request) -> Response:
        return await respond(request, ChatRequest)

    # As Starlette's plain routes: FastAPI's own would look for dependencies to inject, before every first token.
    app.add_route("/v1/completions", completions, ["POST"])
    app.add_route("/v1/chat/completions", chat_completions, ["POST"])
