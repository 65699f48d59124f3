"""Lets a client resume a stream, by repeating its request with the same `Idempotency-Key` and a `Last-Event-ID`.

The API serializes the whole answer again from the stored events, and the server-sent events that the client already has
are dropped. So this works for every API without code in any of them.
"""

import hashlib
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.backend import Backend
from baton.api.errors import invalid
from baton.api.http.caller import Caller
from baton.api.http.endpoint import IS_RETRY, REQUEST_BACKEND
from baton.api.http.request_ids import make_id_deterministic, unique_id
from baton.api.http.streaming import rewrite_chunks
from baton.telemetry.request_context import current_context

ID_HEADER, KEY_HEADER = "Last-Event-ID", "Idempotency-Key"
NOT_STORED = "unkept"  # the id of an event that bypassed Redis
START_OVER = f"Send {ID_HEADER}: 0 for a whole answer"


@dataclass
class ResumeToken:
    """Identifies one HTTP request's answers in Redis, and how much of them its client already has."""

    request_id: str  # the prefix of its jobs' ids
    key_prefixes: list[str]  # of their records' keys. A new record uses the first.
    last_event_id: str | None
    digest: "hashlib._Hash"  # of its path and body
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    stored: bool = True
    jobs: int = 0  # queued so far
    events: int = 0  # server-sent events so far, including the skipped ones
    skipped: int = 0

    @property
    def is_retry(self) -> bool:
        return self.last_event_id is not None

    def keys(self, job_id: str) -> list[str]:
        """The keys under which the job's record may be stored."""
        number = job_id.removeprefix(self.request_id)
        return [hashlib.sha256((prefix + number).encode()).hexdigest()[:32] for prefix in self.key_prefixes]

    def check(self, job_id: str) -> None:
        if self.last_event_id == NOT_STORED:
            raise invalid(ID_HEADER, f"Redis was down, so the answer was not kept. {START_OVER}")
        if self.last_event_id is not None and not re.fullmatch("[0-9]{1,9}", self.last_event_id):
            raise invalid(ID_HEADER, "it must be the id of the last event that arrived, or 0")
        self.skipped = int(self.last_event_id or 0)
        if self.skipped and job_id != self.request_id:
            raise invalid(ID_HEADER, f"the events of several prompts come in no fixed order. {START_OVER}")

    def number_events(self, chunk: bytes) -> bytes:
        numbered = []
        for event in chunk.split(b"\n\n")[:-1]:
            self.events += 1
            if self.events > self.skipped:
                numbered.append(b"%b\nid: %b\n\n" % (event, str(self.events if self.stored else NOT_STORED).encode()))
        return b"".join(numbered)


def _name_request(scope: Scope, idempotency_key: str | None, is_retry: bool) -> str:
    """Without an Idempotency-Key, a request is identified by the X-Request-Id that a router generated for it.

    An id that came with the request is not used, since a service mesh sends the same one for a whole trace.
    """
    header_id = current_context().label.request_id
    if not idempotency_key and not is_retry and header_id != unique_id(scope):
        return unique_id(scope)
    make_id_deterministic(scope, name := idempotency_key or header_id)
    return name


def with_resume_tokens(app: ASGIApp, backend_for: Callable[[ResumeToken], Backend]) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        digest = hashlib.sha256(scope["path"].encode(errors="replace") + b"\n")
        headers = Headers(scope=scope)
        last_event = headers.get(ID_HEADER) or None
        name = _name_request(scope, headers.get(KEY_HEADER), is_retry=last_event is not None)
        key_prefixes = [f"{name}-{key[:24]}" for key in Caller.of(scope).storage_keys(name)]
        token = ResumeToken(unique_id(scope), key_prefixes, last_event, digest)
        scope[REQUEST_BACKEND], scope[IS_RETRY] = backend_for(token), token.is_retry
        rewrite_chunks(scope, token.number_events)

        async def receive_and_digest() -> Message:
            digest.update((message := await receive()).get("body", b""))
            return message

        await app(scope, receive_and_digest, send)

    return wrapped
