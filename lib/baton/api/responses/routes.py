"""The one route of the Responses API that needs no stored response."""

from starlette.responses import Response

from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.output.serializer import narrate
from baton.api.responses.replies import ResponseEvent, ResponseObject
from baton.api.responses.requests import ResponseRequest
from baton.api.responses.serializer import ResponseSerializer


async def _create(call: ApiRequest[ResponseRequest]) -> Response:
    return await narrate(call, ResponseSerializer(call.id, call.body))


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
