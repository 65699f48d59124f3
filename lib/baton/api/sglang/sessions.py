"""/open_session, /close_session, and a turn of /generate between them."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated

from msgspec import DecodeError, Struct
from msgspec.json import decode, encode
from pydantic import Field
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import ApiRequest, Endpoint
from baton.api.http.streaming import json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.model import ServedModel
from baton.api.output.choice import Delta
from baton.api.output.processor import OutputProcessor
from baton.api.sglang.requests import MAX_RID_CHARACTERS, GenerateRequest
from baton.api.sglang.session_history import SESSION_VERSION, Exchange, History
from baton.api.sglang.session_store import StoredSession
from baton.utils.errors import RequestError

_SessionId = Annotated[str, Field(max_length=MAX_RID_CHARACTERS)]
_PARAM = "session_params.id"


class OpenSessionRequest(RequestModel):
    session_id: _SessionId = ""


class CloseSessionRequest(RequestModel):
    session_id: _SessionId


class SessionClosed(Struct):
    closed: bool  # False if there was none


@dataclass
class SessionTurn:
    """Only a turn that finishes is kept, so one that fails can be sent again."""

    _call: ApiRequest[GenerateRequest]
    _key: str
    _revision: str
    _earlier: History
    _tokens: list[int] = field(default_factory=list)

    @classmethod
    async def begin(cls, call: ApiRequest[GenerateRequest]) -> "SessionTurn | None":
        if not (params := call.body.session_params):
            return None
        for key in call.caller.storage_keys(params.id):
            if kept := await call.sessions.get(key):
                break
        else:
            raise invalid(_PARAM, "there is no such session. It may have expired, or be another API key's")
        try:
            history = decode(kept.value, type=History)
        except (DecodeError, UnicodeDecodeError):
            history = None
        if not history or history.version != SESSION_VERSION:
            raise invalid(_PARAM, "the session is damaged, or is of a later release")
        return cls(call, key, kept.revision, history.before(params, call.id if call.asked_again else None))

    def answer(self, model: ServedModel) -> OutputProcessor:
        body, earlier = self._call.body, self._earlier
        if earlier.tokens and earlier.tokenizer != model.tokenizer_digest:
            raise invalid(_PARAM, "the model's tokenizer has changed since the session began")
        (item,) = body.items
        new = (
            model.encode_text(item.prompt, not earlier.tokens, "text") if isinstance(item.prompt, str) else item.prompt
        )
        return body.answer_to([replace(item, prompt=earlier.tokens + new)], self._call.id, model)

    async def take(self, delta: Delta, answer: OutputProcessor, rid: str) -> None:
        """Before the client hears of the finish, so that its next turn finds this one."""
        self._tokens += delta.tokens
        if delta.finish:
            call, prompt = self._call, answer.tasks[0].job.prompt
            history = Exchange(rid, call.id, answer.model.tokenizer_digest, prompt, self._tokens).after(self._earlier)
            kept = _kept(history)
            if await call.sessions.put(self._key, kept, self._revision):
                return
            # A router that this client has left may have stored the very same turn.
            if not (theirs := await call.sessions.get(self._key)) or theirs.value != kept.value:
                message = "The session was closed, or had another turn, while this one was answered. It is not kept."
                raise RequestError("conflict", message, _PARAM)


def _kept(history: History) -> StoredSession:
    return StoredSession(secrets.token_hex(8), encode(history))


async def _open(call: ApiRequest[OpenSessionRequest]) -> Response:
    name = call.body.session_id or secrets.token_hex(16)
    if not await call.sessions.put(call.caller.storage_key(name), _kept(History()), None):
        raise RequestError("conflict", "A session with this id is already open.", "session_id")
    return json_response(name)


async def _close(call: ApiRequest[CloseSessionRequest]) -> Response:
    closed = [await call.sessions.delete(key) for key in call.caller.storage_keys(call.body.session_id)]
    return json_response(SessionClosed(any(closed)))


SESSION_ENDPOINTS = [
    Endpoint(
        path="/open_session", summary="Begin a history of turns", handle=_open, body=OpenSessionRequest, reply=str
    ),
    Endpoint(path="/close_session", summary="Forget one", handle=_close, body=CloseSessionRequest, reply=SessionClosed),
]
