"""Asking again. A client repeats its request with the same `Idempotency-Key`, and with `Last-Event-ID`.

The whole answer is then put into words anew, by the same steps from the same stored events, and the events that the
client has are left out. So every dialect can do it, and none knows of it.
"""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from baton.api.backend import Backend
from baton.api.errors import invalid
from baton.api.http.caller import Caller
from baton.api.http.endpoint import IS_RETRY, REQUEST_BACKEND
from baton.api.http.request_ids import header_id, make_id_deterministic, unique_id
from baton.api.http.streaming import rewrite_chunks

HEADER, KEY_HEADER = "Last-Event-ID", "Idempotency-Key"
UNKEPT = "unkept"  # the id of an event that did not come by way of Redis
START_OVER = f"Send {HEADER}: 0 for a whole answer"


@dataclass
class ResumeToken:
    """One HTTP request's claim to its answers."""

    request_id: str  # with which the ids of its jobs start
    key_prefixes: list[str]  # of their records. A new record goes under the first.
    header: str | None
    asked: "hashlib._Hash"  # its path and its body
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    kept: bool = True
    jobs: int = 0  # that it has queued
    events: int = 0  # that have been put into words
    skipped: int = 0

    @property
    def again(self) -> bool:
        return self.header is not None

    def keys(self, job_id: str) -> list[str]:
        """Under which the job's record may lie."""
        number = job_id.removeprefix(self.request_id)
        return [hashlib.sha256((prefix + number).encode()).hexdigest()[:32] for prefix in self.key_prefixes]

    def check(self, job_id: str) -> None:
        if self.header == UNKEPT:
            raise invalid(HEADER, f"Redis was down, so the answer was not kept. {START_OVER}")
        if self.header is not None and not (
            self.header.isascii() and self.header.isdecimal() and len(self.header) < 10
        ):
            raise invalid(HEADER, "it must be the id of the last event that arrived, or 0")
        self.skipped = int(self.header or 0)
        if self.skipped and job_id != self.request_id:
            raise invalid(HEADER, f"the events of several prompts come in no fixed order. {START_OVER}")

    def number(self, chunk: bytes) -> bytes:
        numbered = []
        for event in chunk.split(b"\n\n")[:-1]:
            self.events += 1
            if self.events > self.skipped:
                numbered.append(b"%b\nid: %b\n\n" % (event, str(self.events if self.kept else UNKEPT).encode()))
        return b"".join(numbered)


def _name_request(scope: Scope, idempotency_key: str | None, again: bool) -> str:
    """Without an Idempotency-Key, a request is known by the X-Request-Id that a router minted for it.

    One that came with the request names nothing, since a mesh sends the same for every request of a trace.
    """
    if not idempotency_key and not again and header_id(scope) != unique_id(scope):
        return unique_id(scope)
    make_id_deterministic(scope, name := idempotency_key or header_id(scope))
    return name


def with_tickets(app: ASGIApp, backend_for: Callable[[ResumeToken], Backend]) -> ASGIApp:
    async def issue(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        asked = hashlib.sha256(scope["path"].encode(errors="replace") + b"\n")
        headers = Headers(scope=scope)
        last_event = headers.get(HEADER) or None
        name = _name_request(scope, headers.get(KEY_HEADER), again=last_event is not None)
        key_prefixes = [f"{name}-{key[:24]}" for key in Caller.of(scope).storage_keys(name)]
        ticket = ResumeToken(unique_id(scope), key_prefixes, last_event, asked)
        scope[REQUEST_BACKEND], scope[IS_RETRY] = backend_for(ticket), ticket.again
        rewrite_chunks(scope, ticket.number)

        async def receive_and_digest() -> Message:
            asked.update((message := await receive()).get("body", b""))
            return message

        await app(scope, receive_and_digest, send)

    return issue
