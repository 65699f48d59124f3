"""What every dialect's routes share: a body within its limits, the served model, and a place in the OpenAPI document.

They are Starlette's plain routes. FastAPI's own would look for dependencies to inject, before every first token.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from baton.api.backend import Backend
from baton.api.http.body import BodyReader
from baton.api.http.caller import Caller, CallerBackend
from baton.api.http.request_ids import unique_id
from baton.api.http.streaming import cancel_on_disconnect, json_response
from baton.api.input.multimodal.attachments import MediaNotFetchedError
from baton.api.input.sampling_options import RequestModel
from baton.api.input.structured_output.checks import Allowance, UncheckedGrammarError
from baton.api.model import ServedModel
from baton.api.sglang.session_store import SessionStore
from baton.utils.errors import ModelReplacedError
from baton.utils.fair_queue import TenantUsage
from baton.utils.thread_pool import FairThreadPool

REQUEST_BACKEND = "baton.backend"  # in a scope: the one that middleware has given this request
IS_RETRY = "baton.asked_again"  # likewise: the client wants the answer to an earlier attempt
_TOKENISE_INLINE_BYTES = 2 << 10  # up to here, tokenising holds the event loop for about as long as a thread would
_TOKENISE_ALONE_BYTES = 256 << 10  # larger bodies take turns, as tokenising may take 300 times a text's size
_NEW_TRIES = 2  # of a request whose weights have left the pool
_tokenisers, _lone_tokeniser = FairThreadPool(4, "tokenizer"), FairThreadPool(1, "lone-tokenizer")
_quick_checker, _slow_checker = (
    FairThreadPool(1, "quick-check"),
    FairThreadPool(1, "slow-check"),
)  # for requests with new grammars
_viewers = FairThreadPool(2, "image")  # decoding the largest image takes over 500 MB

Body = TypeVar("Body", bound=RequestModel, covariant=True)
T = TypeVar("T")


@dataclass(frozen=True)
class ApiRequest(Generic[Body]):
    """A request that has arrived."""

    body: Body
    backend: Backend
    id: str
    arrived: float
    _intake: BodyReader
    _scope: Scope
    _receive: Receive

    @property
    def caller(self) -> Caller:
        return Caller.of(self._scope)

    @property
    def path_params(self) -> dict[str, str]:
        return dict(self._scope["path_params"])

    @property
    def asked_again(self) -> bool:
        return bool(self._scope.get(IS_RETRY))

    @property
    def sessions(self) -> SessionStore:
        store: SessionStore = self._scope["app"].state.sessions
        return store

    async def with_model(self, name: str | None, work: Callable[[ServedModel], T]) -> T:
        """Wait for the model of that name, and do the work that blocks, such as tokenising. It may begin again."""
        model = (await self.backend.model(name, self._scope["method"] == "GET")).named(name)
        size, allowance = self._intake.size, Allowance(waits_for="none")
        huge = size > _TOKENISE_ALONE_BYTES
        threads = None if size <= _TOKENISE_INLINE_BYTES else _lone_tokeniser if huge else _tokenisers
        task = partial(allowance.run, partial(work, model))
        try:
            while True:
                try:
                    if not threads:
                        return task()
                    result = await asyncio.wrap_future(threads.submit(self.caller.tenant, size, task))
                    break
                except MediaNotFetchedError as unfetched:
                    files = await self._fetch(unfetched.urls)
                    size += sum(map(len, files.values()))
                    task = partial(allowance.run, partial(work, model.seeing(files)))
                    threads, allowance.waits_for = _viewers, "quick"
                except UncheckedGrammarError as unchecked:
                    if unchecked.slow or huge:
                        threads, allowance.waits_for = _slow_checker, "any"
                    else:
                        threads, allowance.waits_for = _quick_checker, "quick"
        finally:
            allowance.abandoned = True  # cancelling the wait does not stop the thread
        self._intake.settle(model.card.context_tokens)
        return result

    async def _fetch(self, urls: list[str]) -> dict[str, bytes]:
        from baton.api.input.multimodal.fetch import fetch_all  # a worker has no other use for an HTTP client

        return await fetch_all(urls, self._scope["app"].state.settings.media_hosts, self._intake.add) if urls else {}

    async def reply(self, work: Coroutine[Any, Any, Any]) -> Response:
        """The work's result as JSON, which it may be already. It is cancelled if the client leaves."""
        return json_response(await cancel_on_disconnect(self._receive, work))


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    path: str
    summary: str
    handle: Callable[[ApiRequest[Any]], Awaitable[Response]]
    body: type[RequestModel] | None = None  # without one, the method is GET
    empty_body: bytes = b""  # what no body at all stands for
    reply: Any  # a type that msgspec can describe
    event: Any = None  # likewise of a stream's `data`, if it can stream

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


class EndpointApp:
    """An Endpoint as an ASGI application."""

    def __init__(self, endpoint: Endpoint, backend: Backend, budget: TenantUsage) -> None:
        self._endpoint = endpoint
        self._backend = backend
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        schema, intake = self._endpoint.body, BodyReader(self._budget, Caller.of(scope).tenant)
        try:
            body = (
                await intake.read(Request(scope, receive), schema, self._endpoint.empty_body)
                if schema
                else RequestModel()
            )
            request_id, cache_scope = unique_id(scope), scope["app"].state.settings.kv_scope
            backend = CallerBackend(
                scope.get(REQUEST_BACKEND, self._backend), Caller.of(scope), request_id, cache_scope
            )

            async def answer() -> None:
                call = ApiRequest(body, backend, request_id, time.monotonic(), intake, scope, receive)
                response = await self._endpoint.handle(call)
                await response(scope, receive, send)

            for _ in range(_NEW_TRIES):
                with suppress(ModelReplacedError):  # nothing of an answer has been sent, so it can be made anew
                    return await answer()
            await answer()
        finally:
            intake.release()


def build_routes(endpoints: list[Endpoint], backend: Backend) -> list[Route]:
    budget = TenantUsage()  # of the bytes of large bodies
    return [Route(each.path, EndpointApp(each, backend, budget), methods=[each.method]) for each in endpoints]
