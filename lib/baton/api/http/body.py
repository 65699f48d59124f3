"""Reads request bodies within a size and time limit. Large bodies also share one memory budget."""

import asyncio
from functools import partial
from typing import TypeVar

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope

from baton.api.http.headers import headers_of
from baton.api.http.uvicorn_protocol import BODY_ARRIVED
from baton.api.input.json_parsing import parse
from baton.utils.clock import active_timeout
from baton.utils.errors import RequestError
from baton.utils.fair_queue import TenantUsage
from baton.utils.thread_pool import FairThreadPool

MAX_BODY_BYTES = 8 << 20
MAX_BODY_SECONDS = 120
MAX_PENDING_BYTES = 256 << 20  # of all large bodies that are not jobs yet, or that far outweigh their prompts
SMALL_BYTES = 32 << 10  # a smaller body is parsed inline, and is exempt from the budget so no flood blocks it
_BYTES_PER_VALUE = 40  # what Python takes for a number in a list
_FREE_BYTES, _FREE_BYTES_PER_TOKEN = 1 << 20, 64

_parser_pool = FairThreadPool(1, "parser")  # parsing holds the GIL, so more threads would only take more memory

Schema = TypeVar("Schema", bound=BaseModel)


class BodyReader:
    """Reads one body, and holds its part of the memory budget until `release`.

    Bytes count when they arrive, not when they are announced, so idle connections take nothing.
    """

    def __init__(self, budget: TenantUsage, tenant: str) -> None:
        self.size = 0
        self._budget, self._tenant = budget, tenant
        self._reserved = 0

    async def read(self, scope: Scope, receive: Receive, schema: type[Schema], if_empty: bytes = b"") -> Schema:
        _check_headers(headers_of(scope))
        arriving = self._receive(receive) if scope.get(BODY_ARRIVED) else self._receive_in_time(receive)
        body = await arriving or bytearray(if_empty)
        if self.size <= SMALL_BYTES:
            return parse(body, schema)[0]
        parsing = _parser_pool.submit(self._tenant, self.size, partial(parse, body, schema))
        fields, values = await asyncio.wrap_future(parsing)
        self._reserve(self.size + values * _BYTES_PER_VALUE)
        return fields

    def release_parsed(self, context_tokens: int) -> None:
        """A body lives as long as its response. Keep reserved only what exceeds the size of a full-context prompt."""
        self._reserve(max(0, self._reserved - _FREE_BYTES - _FREE_BYTES_PER_TOKEN * context_tokens))

    def add(self, size: int) -> None:
        """Reserve more bytes, for a media file that the body refers to."""
        self._reserve(self._reserved + size)

    def release(self) -> None:
        self._reserve(0)

    async def _receive_in_time(self, receive: Receive) -> bytearray:
        try:
            async with active_timeout(MAX_BODY_SECONDS):
                return await self._receive(receive)
        except TimeoutError:
            raise HTTPException(408, f"The body took over {MAX_BODY_SECONDS} s", {"connection": "close"}) from None

    async def _receive(self, receive: Receive) -> bytearray:
        body = bytearray()
        while (message := await receive())["type"] != "http.disconnect":
            self.size += len(chunk := message.get("body", b""))
            if self.size > SMALL_BYTES:
                _check_size(self.size)
                self._reserve(self.size)
            body += chunk
            if not message.get("more_body"):
                return body
        raise RequestError("invalid_request", "The body was cut short.")

    def _reserve(self, total: int) -> None:
        owner, more = (self._tenant, ""), total - self._reserved
        if more > 0 and not self._budget.allows(owner, more, MAX_PENDING_BYTES):
            raise RequestError("overloaded", "Too many large requests are arriving at once.")
        if more:
            self._budget.add(owner, more)
        self._reserved = total


def _check_headers(headers: dict[str, str]) -> None:
    if (encoding := headers.get("content-encoding", "identity").lower()) not in ("identity", "", "utf-8"):
        raise HTTPException(415, f"A body in {encoding!r:.40} is not read. Send it uncompressed")
    _check_size(int(headers.get("content-length", 0)))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError("request_too_large", f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
