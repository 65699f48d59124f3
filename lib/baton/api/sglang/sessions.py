"""/open_session, /close_session, and the /generate turns between them."""

import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated

from msgspec import DecodeError, Struct
from msgspec.json import decode, encode
from pydantic import Field
from starlette.responses import Response

from baton.api.errors import invalid
from baton.api.http.endpoint import IS_RETRY, ApiRequest, Endpoints
from baton.api.http.streaming import json_response
from baton.api.input.sampling_options import RequestModel
from baton.api.model import ServedModel
from baton.api.output.choice import ChoiceDelta
from baton.api.output.processor import OutputProcessor
from baton.api.sglang.protocol import MAX_RID_CHARACTERS, GenerateRequest
from baton.api.sglang.session_history import SESSION_VERSION, History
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
    """One /generate call in a session. Only a finished turn is stored, so a failed one can be sent again."""

    _request: ApiRequest[GenerateRequest]
    _key: str
    _revision: str
    _history: History
    _tokens: list[int] = field(default_factory=list)

    @classmethod
    async def begin(cls, request: ApiRequest[GenerateRequest]) -> "SessionTurn | None":
        if not (params := request.body.session_params):
            return None
        for key in request.caller.storage_keys(params.id):
            if stored := await request.sessions.get(key):
                break
        else:
            raise invalid(_PARAM, "there is no such session. It may have expired, or be another API key's")
        try:
            history = decode(stored.value, type=History)
        except (DecodeError, UnicodeDecodeError):
            history = None
        if not history or history.version != SESSION_VERSION:
            raise invalid(_PARAM, "the session is damaged, or is of a later release")
        retried = request.id if request.scope.get(IS_RETRY) else None
        return cls(request, key, stored.revision, history.before(params, retried))

    def create_output(self, model: ServedModel) -> OutputProcessor:
        body, past = self._request.body, self._history
        if past.tokens and past.tokenizer != model.tokenizer_digest():
            raise invalid(_PARAM, "the model's tokenizer has changed since the session began")
        (item,) = body.items
        new = item.prompt if isinstance(item.prompt, list) else model.encode_text(item.prompt, not past.tokens, "text")
        return body.create_output(self._request.id, model, [replace(item, prompt=past.tokens + new)])

    async def record(self, delta: ChoiceDelta, output: OutputProcessor, rid: str) -> None:
        """Call it before the client sees the delta, so that the client's next turn finds this one stored."""
        self._tokens += delta.tokens
        if delta.finish:
            request, prompt, tokenizer = self._request, output.prompts[0].job.prompt, output.model.tokenizer_digest()
            stored = _to_stored(self._history.with_turn(rid, request.id, tokenizer, prompt, self._tokens))
            if await request.sessions.put(self._key, stored, self._revision):
                return
            # The client may have retried, and its previous router may have stored the same turn.
            if not (current := await request.sessions.get(self._key)) or current.value != stored.value:
                message = "The session was closed, or had another turn, while this turn ran. This turn was not stored."
                raise RequestError("conflict", message, _PARAM)


def _to_stored(history: History) -> StoredSession:
    return StoredSession(secrets.token_hex(8), encode(history))


routes = Endpoints()


@routes.add("/open_session", "Open a session", OpenSessionRequest, str)
async def open_session(request: ApiRequest[OpenSessionRequest]) -> Response:
    name = request.body.session_id or secrets.token_hex(16)
    if not await request.sessions.put(request.caller.storage_key(name), _to_stored(History()), None):
        raise RequestError("conflict", "A session with this id is already open.", "session_id")
    return json_response(name)


@routes.add("/close_session", "Close a session", CloseSessionRequest, SessionClosed)
async def close_session(request: ApiRequest[CloseSessionRequest]) -> Response:
    closed = [await request.sessions.delete(key) for key in request.caller.storage_keys(request.body.session_id)]
    return json_response(SessionClosed(any(closed)))
