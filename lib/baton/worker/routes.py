"""The routes that only a pool's router calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import APIRouter, Request, Response

from baton.api.body import read_bytes
from baton.api.streaming import ClosingStream
from baton.core.errors import RequestError
from baton.core.wire import CARD_PATH, GENERATE_PATH, STATUS_PATH, Dispatch
from baton.worker.front import Front

MAX_DISPATCH_BYTES = 32 << 20  # millions of tokens, and still within a frame to the engine

_encode = msgspec.json.Encoder().encode


def pool_routes(front: Front) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.post(GENERATE_PATH)
    async def generate(request: Request) -> Response:
        try:
            dispatch = msgspec.json.decode(await read_bytes(request, MAX_DISPATCH_BYTES), type=Dispatch)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestError("invalid_request", str(error)) from None
        return _stream(front.run(dispatch))

    @routes.get(STATUS_PATH)
    async def status() -> Response:
        return _stream(front.statuses())

    @routes.get(CARD_PATH)
    async def card() -> Response:
        return Response(_encode(front.loaded().card), media_type="application/json")

    return routes


def _stream(values: AsyncGenerator[object, None]) -> Response:
    async def lines() -> AsyncGenerator[bytes, None]:
        async with aclosing(values):
            async for value in values:
                yield _encode(value) + b"\n"

    return ClosingStream(lines(), "application/x-ndjson")
