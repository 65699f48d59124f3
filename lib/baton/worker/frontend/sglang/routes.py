"""What SGLang's router asks of a pool's worker: facts about it, and answers to requests that name rooms."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, PrivateAttr, model_validator
from starlette.responses import Response

from baton.api.backend import WrappedBackend
from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.input.sampling_options import is_absent
from baton.api.model import ServedModel
from baton.api.output.processor import OutputProcessor
from baton.protocol.job import Failed, Job, Output
from baton.protocol.wire import MAX_WAIT_SECONDS, JobDispatch
from baton.utils.errors import RequestError
from baton.utils.queue_time import QueueTimeTracker
from baton.worker.frontend.frontend import Frontend
from baton.worker.frontend.sglang.bootstrap import BootstrapFields
from baton.worker.frontend.sglang.prefill_response import PrefillResponse

_PATHS_WITH_ROOMS = ("/generate", "/v1/completions", "/v1/chat/completions")
_JOIN_SECONDS = 10.0  # that decode waits for prefill's offer, which is made before any queueing
_REFUSAL_SECONDS = 60.0  # for which prefill remembers why it refused a room, if no time-out is set


class _BootstrapMixin(BaseModel):
    """A mixin for a request body. It takes out the bootstrap fields, and records the jobs that the body makes."""

    _bootstrap: BootstrapFields | None = PrivateAttr(None)
    _dispatches: dict[str, JobDispatch] = PrivateAttr(default_factory=dict)  # by job id

    @model_validator(mode="wrap")
    @classmethod
    def _take_rooms(cls, fields: dict[str, Any], validate: Any) -> Any:
        body = validate({name: value for name, value in fields.items() if name not in BootstrapFields.model_fields})
        if not all(is_absent(fields.get(name)) for name in BootstrapFields.model_fields):
            if getattr(body, "session_params", None):
                raise invalid("session_params", "behind SGLang's router, the two workers would not share the history")
            body._bootstrap = BootstrapFields.model_validate(fields)
        return body

    def create_output(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        output: OutputProcessor = super().create_output(unique_id, model)  # type: ignore[misc]
        if self._bootstrap:
            dispatches = self._bootstrap.dispatches([state.job for state in output.prompts], _JOIN_SECONDS)
            self._dispatches = {dispatch.job.id: dispatch for dispatch in dispatches}
        return output

    def generate_in_room(self, frontend: Frontend, job: Job, arrival: QueueTimeTracker) -> AsyncGenerator[Output, None]:
        return frontend.generate_dispatch(self._dispatches[job.id], arrival)


def with_rooms(endpoint: Endpoint, frontend: Frontend) -> Endpoint:
    """The endpoint as a pool's worker serves it, to whoever has the pool token."""
    if endpoint.path not in _PATHS_WITH_ROOMS:
        return endpoint
    assert endpoint.body

    async def handle(request: ApiRequest[Any]) -> Response:
        if not request.body._bootstrap:
            return await endpoint.handle(request)
        if frontend.role == "prefill":
            return await _offer(request, frontend)
        # Decode's jobs join their rooms. The route writes the whole answer as usual, prompt logprobs included.
        backend = WrappedBackend(frontend, partial(request.body.generate_in_room, frontend))
        return await endpoint.handle(replace(request, backend=backend))

    return replace(endpoint, body=type(endpoint.body.__name__, (_BootstrapMixin, endpoint.body), {}), handle=handle)


async def _offer(request: ApiRequest[Any], frontend: Frontend) -> Response:
    body, seconds = request.body, frontend.settings.queue_timeout_seconds

    def reject_rooms(error: RequestError) -> None:
        if frontend.started:
            rooms = body._bootstrap.rooms(len(body._dispatches) or 1)
            frontend.engine.reject_rooms(rooms, Failed.of(error), seconds or _REFUSAL_SECONDS)

    try:
        await request.with_model(body.model, partial(body.create_output, request.id))
    except RequestError as error:
        reject_rooms(error)
        raise
    for dispatch in body._dispatches.values():
        dispatch.wait_seconds = seconds or MAX_WAIT_SECONDS  # The router disconnects when decode gives up.
    return PrefillResponse(frontend, list(body._dispatches.values()), reject_rooms)


def sglang_routes(frontend: Frontend) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/server_info")
    @routes.get("/get_server_info")
    async def server_info() -> dict[str, Any]:
        started = frontend.loaded()
        return {
            "served_model_name": started.card.name,
            "context_length": started.card.context_tokens,
            "disaggregation_mode": frontend.role,
            "disaggregation_bootstrap_port": started.bootstrap_port,
            "dp_size": 1,
        }

    @routes.get("/model_info")
    async def model_info() -> dict[str, Any]:
        # Given a `model_path`, the router would ask the hub for a tokenizer that it does not need.
        card = frontend.loaded().card
        return {"served_model_name": card.name, "is_generation": "generate" in card.tasks}

    @routes.get("/get_load")
    async def load() -> list[dict[str, int]]:
        load = frontend.engine.load
        groups = len(frontend.started.window_pages) if frontend.started else 1  # A token has a page in each.
        tokens = load.pages.in_use * frontend.settings.page_size // groups + load.queued_tokens
        return [{"num_reqs": load.running + load.waiting, "num_waiting_reqs": load.waiting, "num_tokens": tokens}]

    @routes.get("/health_generate")
    async def health_generate() -> dict[str, str]:
        if not frontend.ready():  # The watchdog already knows whether the engine takes steps.
            raise RequestError("unavailable", "The server cannot serve a request now.")
        return {"status": "ready"}

    return routes
