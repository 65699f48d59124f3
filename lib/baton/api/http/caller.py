"""Who has sent a request, and what is kept apart for each API key: cached prefixes, sessions and queued answers."""

import hashlib
import hmac
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import cached_property

from starlette.types import Scope

from baton.api.backend import Backend, WrappedBackend
from baton.config.settings import CacheScope
from baton.protocol.job import Job, Output
from baton.utils.arrival import Arrival

CALLER = "baton.caller"  # in a scope


@dataclass(frozen=True)
class Caller:
    key: bytes = field(default=b"", repr=False)  # the API key that was accepted. It is empty where none is asked for.
    credentials: frozenset[bytes] = field(default=frozenset(), repr=False)  # all that the request carried
    secret: bytes = field(default=b"", repr=False)  # the server's, which all routers of a pool share

    @classmethod
    def of(cls, scope: Scope) -> "Caller":
        return scope.get(CALLER) or cls()

    @cached_property
    def tenant(self) -> str:
        return self.public_id("") if self.key else ""

    def public_id(self, name: str) -> str:
        """For replies and logs. It is an HMAC, so a key cannot be guessed from it."""
        return hmac.digest(self.secret, self.key + b"\n" + name.encode(errors="surrogatepass"), "sha256").hex()[:24]

    def storage_key(self, name: str) -> str:
        """Where a store keeps what this caller has given that name. It must stay out of replies and logs.

        A server with no keys goes by whatever was sent, since a gateway before it may have checked that.
        """
        return _storage_key(frozenset({self.key}) if self.key else self.credentials, name)

    def storage_keys(self, name: str) -> list[str]:
        """Where to look for it, in order. Release 0.1.0 stored it under all of the request's credentials."""
        return list(dict.fromkeys([self.storage_key(name), _storage_key(self.credentials, name)]))


class CallerBackend(WrappedBackend):
    """The back end of one request. It marks each job with its tenant, and salts its prefixes with the API key."""

    def __init__(self, backend: Backend, caller: Caller, request: str, cache_scope: CacheScope) -> None:
        super().__init__(backend)
        self._tenant, self._request = caller.tenant, request
        # Not the tenant, which changes with the pool token: a tier on disk or in Redis outlasts that.
        self._salt = caller.storage_key("\0prefix cache") if caller.key and cache_scope == "key" else ""

    def generate(self, job: Job, arrival: Arrival) -> AsyncGenerator[Output, None]:
        job.tenant, job.request = self._tenant, self._request
        if self._salt:
            job.cache_salt = hashlib.sha256(json.dumps([self._salt, job.cache_salt]).encode()).hexdigest()
        return self._backend.generate(job, arrival)


def _storage_key(credentials: frozenset[bytes], name: str) -> str:
    return hashlib.sha256(b"\n".join([*sorted(credentials), b"", name.encode(errors="surrogatepass")])).hexdigest()[:32]
