"""The bodies and replies of /admin/."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field
from starlette.responses import Response

from baton.api.admin.coordinator import AdminCoordinator, WorkerChange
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
    """A misspelt field is refused, since leaving one out asks for something else."""

    model_config = ConfigDict(extra="forbid")


class ChangeRequest(AdminFields):
    timeout: Annotated[float, Field(gt=0, le=86400)] = 600


class MemoryRequest(ChangeRequest):
    tags: Annotated[list[MemoryTag], Field(max_length=8)] = Field(default_factory=lambda: list(MEMORY_TAGS))


class UpdateRequest(ChangeRequest):
    source: Annotated[str, Field(max_length=1024), AfterValidator(_check_source)] | None = None


class ReadRequest(AdminFields):
    name: Annotated[str, Field(max_length=1024)]
    rows: Annotated[int, Field(ge=1, le=1 << 20)] = 1


def admin_endpoints(administrator: AdminCoordinator) -> list[Endpoint]:
    async def changed(change: Awaitable[list[WorkerChange]]) -> object:
        return {"workers": await change}

    async def flush(_: AdminFields) -> object:
        return {"flushed_pages": await administrator.flush()}

    async def read(body: ReadRequest) -> object:
        found = await administrator.read(body.name, body.rows)
        return {"name": body.name, "shape": found.shape, "values": found.values, "fingerprint": found.fingerprint}

    return [
        _endpoint(
            "release_memory", MemoryRequest, lambda body: changed(administrator.release(body.tags, body.timeout))
        ),
        _endpoint("resume_memory", MemoryRequest, lambda body: changed(administrator.resume(body.tags, body.timeout))),
        _endpoint(
            "update_weights", UpdateRequest, lambda body: changed(administrator.update(body.source, body.timeout))
        ),
        _endpoint("read_weight", ReadRequest, read),
        _endpoint("flush_cache", AdminFields, flush),
    ]


def _endpoint(name: str, body: type[RequestModel], act: Callable[[Any], Coroutine[Any, Any, object]]) -> Endpoint:
    async def handle(call: ApiRequest[Any]) -> Response:
        # A change runs to its end, even if its caller has gone.
        return json_response(await asyncio.shield(act(call.body)))

    return Endpoint(path=ADMIN_PREFIX + name, summary=name, handle=handle, body=body, empty_body=b"{}", reply=object)
