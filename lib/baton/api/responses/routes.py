"""The one route of the Responses API that needs no stored response."""

from starlette.responses import Response

from baton.api.endpoint import Call, Endpoint
from baton.api.narration import narrate
from baton.api.responses.narrator import ResponseNarrator
from baton.api.responses.replies import ResponseEvent, ResponseObject
from baton.api.responses.requests import ResponseRequest


async def _create(call: Call[ResponseRequest]) -> Response:
    return await narrate(call, ResponseNarrator(call.id, call.body))


RESPONSES_ENDPOINTS = [
    Endpoint(
        path="/v1/responses",
        summary="Answer a conversation, in the dialect of OpenAI's Responses API",
        handle=_create,
        body=ResponseRequest,
        reply=ResponseObject,
        event=ResponseEvent,
    )
]
