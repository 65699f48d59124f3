"""Anthropic's routes."""

from starlette.responses import Response

from baton.api.anthropic.errors import MESSAGES_PATH
from baton.api.anthropic.replies import Message, MessageEvent, TokenCount
from baton.api.anthropic.requests import MessagesRequest
from baton.api.anthropic.serializer import PING, MessageSerializer
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.model import ServedModel
from baton.api.openai.tokenize import counting_limit
from baton.api.output.serializer import narrate


async def _create(call: ApiRequest[MessagesRequest]) -> Response:
    return await narrate(call, MessageSerializer(call.id, call.body), PING)


async def _count(call: ApiRequest[MessagesRequest]) -> Response:
    def count(model: ServedModel) -> TokenCount:
        return TokenCount(len(call.body.chat().encode(model, counting_limit(model))))

    return await call.reply(call.with_model(call.body.model, count))


ANTHROPIC_ENDPOINTS = [
    Endpoint(
        path=MESSAGES_PATH,
        summary="Answer a conversation, in Anthropic's dialect",
        handle=_create,
        body=MessagesRequest,
        reply=Message,
        event=MessageEvent,
    ),
    Endpoint(
        path=f"{MESSAGES_PATH}/count_tokens",
        summary="Count the tokens of such a conversation's prompt",
        handle=_count,
        body=MessagesRequest,
        reply=TokenCount,
    ),
]
