"""Identifies a request's caller. Cached prefixes, sessions and queued outputs are isolated for each API key."""

import hashlib
import hmac
import json
from dataclasses import dataclass, field
from functools import cached_property

from starlette.types import Scope

from baton.config.settings import CacheScope
from baton.protocol.job import Job

CALLER = "baton.caller"  # scope key


@dataclass(frozen=True)
class Caller:
    key: bytes = field(default=b"", repr=False)  # the accepted API key, or empty if the server has no keys
    credentials: frozenset[bytes] = field(default=frozenset(), repr=False)  # every credential that it sent
    secret: bytes = field(default=b"", repr=False)  # the server's secret, which all routers of a pool share

    @classmethod
    def of(cls, scope: Scope) -> "Caller":
        return scope.get(CALLER) or cls()

    @cached_property
    def tenant(self) -> str:
        return self.public_id("") if self.key else ""

    def public_id(self, name: str) -> str:
        """An id for responses and logs. It is an HMAC, so the key cannot be guessed from it."""
        return hmac.digest(self.secret, self.key + b"\n" + name.encode(errors="surrogatepass"), "sha256").hex()[:24]

    def storage_key(self, name: str) -> str:
        """The key under which a store keeps this caller's item of that name. Keep it out of responses and logs.

        A server without API keys uses whatever credentials were sent, since a gateway may have checked them.
        """
        return _storage_key(frozenset({self.key}) if self.key else self.credentials, name)

    def storage_keys(self, name: str) -> list[str]:
        """The keys to look under, in order. Release 0.1.0 derived its key from all of the request's credentials."""
        return list(dict.fromkeys([self.storage_key(name), _storage_key(self.credentials, name)]))

    def tag_job(self, job: Job, request: str, cache_scope: CacheScope) -> None:
        """Give the job its tenant and request id, and derive its cache salt from the API key."""
        job.tenant, job.request = self.tenant, request
        if self.key and cache_scope == "key":
            job.cache_salt = hashlib.sha256(json.dumps([self._cache_salt, job.cache_salt]).encode()).hexdigest()

    @cached_property
    def _cache_salt(self) -> str:
        """The tenant id is not used, as it changes with the pool token, which a disk or Redis tier outlives."""
        return self.storage_key("\0prefix cache")


def _storage_key(credentials: frozenset[bytes], name: str) -> str:
    return hashlib.sha256(b"\n".join([*sorted(credentials), b"", name.encode(errors="surrogatepass")])).hexdigest()[:32]
