"""The /admin/ routes and their request bodies."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field
from starlette.responses import Response

from baton.api.admin.coordinator import AdminCoordinator
from baton.api.http.auth import ADMIN_PREFIX
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.http.streaming import json_response
from baton.api.input.sampling_options import RequestModel
from baton.config.spec import is_in_redis
from baton.protocol.admin import MEMORY_TAGS, MemoryTag


def _check_source(source: str) -> str:
    if not (source.startswith("/") or (is_in_redis(source) and "@" not in source)) or "\0" in source:
        raise ValueError("must be /folder or redis://host:port/name, with no credentials")
    return source


class AdminFields(RequestModel):
    """Unknown fields are rejected, because a misspelt field would silently take its default."""

    model_config = ConfigDict(extra="forbid")


class AdminChangeRequest(AdminFields):
    timeout: Annotated[float, Field(gt=0, le=86400)] = 600


class MemoryRequest(AdminChangeRequest):
    tags: Annotated[list[MemoryTag], Field(max_length=8)] = Field(default_factory=lambda: list(MEMORY_TAGS))


class UpdateWeightsRequest(AdminChangeRequest):
    source: Annotated[str, Field(max_length=1024), AfterValidator(_check_source)] | None = None


class ReadWeightRequest(AdminFields):
    name: Annotated[str, Field(max_length=1024)]
    rows: Annotated[int, Field(ge=1, le=1 << 20)] = 1


def admin_endpoints(coordinator: AdminCoordinator) -> list[Endpoint]:
    async def release_memory(body: MemoryRequest) -> object:
        return {"workers": await coordinator.release(body.tags, body.timeout)}

    async def resume_memory(body: MemoryRequest) -> object:
        return {"workers": await coordinator.resume(body.tags, body.timeout)}

    async def update_weights(body: UpdateWeightsRequest) -> object:
        return {"workers": await coordinator.update(body.source, body.timeout)}

    async def read_weight(body: ReadWeightRequest) -> object:
        found = await coordinator.read(body.name, body.rows)
        return {"name": body.name, "shape": found.shape, "values": found.values, "fingerprint": found.fingerprint}

    async def flush_cache(_: AdminFields) -> object:
        return {"flushed_pages": await coordinator.flush()}

    return [
        _endpoint("release_memory", MemoryRequest, release_memory),
        _endpoint("resume_memory", MemoryRequest, resume_memory),
        _endpoint("update_weights", UpdateWeightsRequest, update_weights),
        _endpoint("read_weight", ReadWeightRequest, read_weight),
        _endpoint("flush_cache", AdminFields, flush_cache),
    ]


def _endpoint(name: str, body: type[AdminFields], run: Callable[[Any], Coroutine[Any, Any, object]]) -> Endpoint:
    async def handle(request: ApiRequest[Any]) -> Response:
        return json_response(await asyncio.shield(run(request.body)))  # a change completes even if its caller has gone

    return Endpoint(ADMIN_PREFIX + name, name, handle, body, reply=object, empty_body=b"{}")
