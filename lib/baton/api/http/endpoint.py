"""What all routes share: reading the body, preprocessing off the event loop, and the facts for the OpenAPI document.

Endpoints become plain Starlette routes, because FastAPI's dependency injection would add to every request's TTFT.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.api.backend import Backend, WrappedBackend
from baton.api.http.body import BodyReader
from baton.api.http.caller import Caller
from baton.api.http.request_ids import unique_id
from baton.api.http.streaming import cancel_on_disconnect, json_response
from baton.api.input.multimodal.attachments import MediaNotFetchedError
from baton.api.input.sampling_options import RequestModel
from baton.api.input.structured_output.validation import ValidationBudget, ValidationNeededError
from baton.api.model import ServedModel
from baton.api.sglang.session_store import SessionStore
from baton.protocol.job import Job, Output
from baton.utils.errors import ModelReplacedError
from baton.utils.fair_queue import TenantUsage
from baton.utils.queue_time import QueueTimeTracker
from baton.utils.thread_pool import FairThreadPool

REQUEST_BACKEND = "baton.backend"  # scope key: a backend that middleware has chosen for this request
IS_RETRY = "baton.is_retry"  # scope key: the client wants the output of an earlier attempt
_TOKENIZE_INLINE_BYTES = 2 << 10  # up to this size, tokenizing blocks the event loop no longer than a thread hop
_TOKENIZE_SERIAL_BYTES = 256 << 10  # larger bodies run one at a time: tokenizing can take 300 times a text's size
_NO_BODY = RequestModel()
_MAX_RESTARTS = 2  # for a request whose weights were replaced before it started
_tokenizer_pool, _serial_tokenizer_pool = FairThreadPool(4, "tokenizer"), FairThreadPool(1, "serial-tokenizer")
_quick_grammar_pool, _slow_grammar_pool = FairThreadPool(1, "quick-check"), FairThreadPool(1, "slow-check")
_image_pool = FairThreadPool(2, "image")  # decoding the largest image takes over 500 MB

Body = TypeVar("Body", bound=RequestModel, covariant=True)
T = TypeVar("T")
Handler = Callable[["ApiRequest[Any]"], Awaitable[Response]]


@dataclass(slots=True)
class ApiRequest(Generic[Body]):
    """One HTTP request, with its parsed body."""

    body: Body
    backend: Backend
    id: str
    arrived: float
    _reader: BodyReader
    scope: Scope
    _receive: Receive

    @property
    def caller(self) -> Caller:
        return Caller.of(self.scope)

    @property
    def sessions(self) -> SessionStore:
        store: SessionStore = self.scope["app"].state.sessions
        return store

    async def with_model(self, name: str | None, work: Callable[[ServedModel], T]) -> T:
        """Wait for the named model, then run blocking work such as tokenizing. Small requests run inline.

        If the work needs media files or a grammar check, it raises, and is run again on a pool meant for that.
        """
        model = (await self.backend.model(name, self.scope["method"] == "GET")).named(name)
        size, budget = self._reader.size, ValidationBudget(may_wait_for="none")
        huge = size > _TOKENIZE_SERIAL_BYTES
        pool = None if size <= _TOKENIZE_INLINE_BYTES else _serial_tokenizer_pool if huge else _tokenizer_pool
        task = partial(budget.run, partial(work, model))
        try:
            while True:
                try:
                    if not pool:
                        return task()
                    result = await asyncio.wrap_future(pool.submit(self.caller.tenant, size, task))
                    break
                except MediaNotFetchedError as error:
                    files = await self._fetch(error.urls)
                    size += sum(map(len, files.values()))
                    task = partial(budget.run, partial(work, model.with_media(files)))
                    pool, budget.may_wait_for = _image_pool, "quick"
                except ValidationNeededError as error:
                    if error.slow or huge:
                        pool, budget.may_wait_for = _slow_grammar_pool, "any"
                    else:
                        pool, budget.may_wait_for = _quick_grammar_pool, "quick"
        finally:
            budget.abandoned = True  # cancelling the wait does not stop the thread
        self._reader.release_parsed(model.card.context_tokens)
        return result

    async def _fetch(self, urls: list[str]) -> dict[str, bytes]:
        from baton.api.input.multimodal.fetch import fetch_all  # imported late, to spare a worker aiohttp

        return await fetch_all(urls, self.scope["app"].state.settings.media_hosts, self._reader.add) if urls else {}

    async def reply(self, work: Coroutine[Any, Any, Any]) -> Response:
        """Return the work's result as JSON (bytes are sent as they are). The work is cancelled on a disconnect."""
        return json_response(await cancel_on_disconnect(self._receive, work))


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    handle: Handler
    body: type[RequestModel] | None  # None for a GET route
    reply: Any  # a type that msgspec can describe
    event: Any = None  # the type of a stream's `data`, if the route can stream
    empty_body: bytes = b""  # what is parsed in place of a missing body

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


class Endpoints(list[Endpoint]):
    def add(
        self, path: str, summary: str, body: type[RequestModel] | None, reply: Any, event: Any = None
    ) -> Callable[[Handler], Handler]:
        """A decorator that registers a route's handler."""

        def register(handle: Handler) -> Handler:
            self.append(Endpoint(path, summary, handle, body, reply, event))
            return handle

        return register


@dataclass
class EndpointApp:
    """An Endpoint as an ASGI application."""

    endpoint: Endpoint
    backend: Backend
    body_budget: TenantUsage  # bytes of large bodies, shared by all routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, caller, request_id = self.endpoint, Caller.of(scope), unique_id(scope)
        backend: Backend = scope.get(REQUEST_BACKEND, self.backend)
        reader, body = BodyReader(self.body_budget, caller.tenant), _NO_BODY

        def generate(job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
            caller.tag_job(job, request_id, scope["app"].state.settings.kv_scope)
            return backend.generate(job, arrival)

        try:
            if endpoint.body:
                body = await reader.read(scope, receive, endpoint.body, endpoint.empty_body)
            for restarts in range(_MAX_RESTARTS + 1):
                try:
                    tagging = WrappedBackend(backend, generate)
                    request = ApiRequest(body, tagging, request_id, time.monotonic(), reader, scope, receive)
                    response = await endpoint.handle(request)
                    return await response(scope, receive, send)
                except ModelReplacedError:  # no output has been sent, so the request can start again
                    if restarts == _MAX_RESTARTS:
                        raise
        finally:
            reader.release()


def build_routes(endpoints: list[Endpoint], backend: Backend) -> list[Route]:
    body_budget = TenantUsage()
    return [Route(each.path, EndpointApp(each, backend, body_budget), methods=[each.method]) for each in endpoints]
