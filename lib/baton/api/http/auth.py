"""Who may call a server: a client by its API key, an administrator by the admin key, a router by the pool token."""

import asyncio
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Iterable
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.errors import error_response
from baton.api.http.caller import CALLER, Caller
from baton.api.http.origins import OriginPolicy
from baton.config.keys import Keys, read_admin_keys, read_keys
from baton.config.settings import ApiSettings
from baton.telemetry.request_context import current_context
from baton.utils.errors import BatonError, RequestError

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
ADMIN_PREFIX = "/admin/"
REREAD_SECONDS = 0.5

_NEEDS_KEY = "Send a valid API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
_NEEDS_TOKEN = "This worker is part of a pool, and takes only the pool token, as Bearer. Call the pool's router."
_NEEDS_ADMIN_KEY = "Send the admin key, as Bearer. The server's log says at its start where that is."


class PoolToken:
    def __init__(self, token: str) -> None:
        self._token = token.strip().encode()  # HTTP trims a header, and a token read from a file often ends a line

    def admits(self, headers: Headers) -> bool:
        return hmac.compare_digest(_bearer(headers), self._token)


class KeySet:
    """The keys of one kind: those from a setting, and those in files, which may change."""

    def __init__(self, kind: str, read: Callable[[], Keys], path: str | None) -> None:
        self._kind, self._read, self._path = kind, read, path
        self._salt = secrets.token_bytes(32)
        direct, from_files = read()
        self.configured = bool(direct or from_files)
        self._direct = self._digests(direct)
        self._filed = self._last_read = self._digests(from_files)
        self._last_fault = ""

    def __contains__(self, key: bytes) -> bool:
        # Only digests under a secret salt are compared, so the time taken says nothing of a key's text or length.
        digest = self._digest(key)
        return digest in self._direct or digest in self._filed

    def describe(self) -> str:
        places = [f"{len(self._direct)} from the settings"] if self._direct else []
        return " and ".join(places + ([f"{len(self._filed)} in {self._path}"] if self._path else []))

    def reread(self) -> None:
        """A key comes or goes when two readings in a row say so: one alone may have met a file half written."""
        try:
            found, fault = self._digests(self._read().from_files), ""
        except BatonError as error:
            found, fault = frozenset(), str(error)
        agreed = (found & self._last_read) | (self._filed & (found | self._last_read))
        if agreed != self._filed:
            if agreed:
                log.info("The %ss in %s have changed: there are %d", self._kind, self._path, len(agreed))
            else:
                log.error("No %s from a file is accepted now. %s", self._kind, fault or self._last_fault)
        self._filed, self._last_read, self._last_fault = agreed, found, fault

    async def refresh(self) -> None:
        """Take the files as they are now, which needs two readings."""
        for _ in range(2 if self._path else 0):
            await asyncio.to_thread(self.reread)

    async def follow_files(self) -> None:
        while self._path:
            await asyncio.sleep(REREAD_SECONDS)
            await asyncio.to_thread(self.reread)

    def _digests(self, keys: Iterable[str]) -> frozenset[bytes]:
        return frozenset(self._digest(key.encode()) for key in keys)

    def _digest(self, key: bytes) -> bytes:
        return hashlib.blake2b(key, key=self._salt).digest()


class Authenticator:
    """A server's credentials. One that is given a `token` is a pool's worker, and takes that in place of API keys."""

    def __init__(
        self, settings: ApiSettings, token: str | None = None, is_open: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`is_open` names the paths beside OPEN_PATHS that need no API key."""
        self.token = None if token is None else PoolToken(token)
        self.admin_keys = KeySet("admin key", partial(read_admin_keys, settings), settings.admin_key_file)
        self.api_keys = None if self.token else KeySet("API key", partial(read_keys, settings), settings.api_keys_file)
        self._origins = OriginPolicy(settings.allowed_origins, settings.host)
        self._is_open = is_open
        self._secret = settings.required_pool_token().encode() if settings.pool_token else secrets.token_bytes(32)

    def announce(self) -> None:
        if self.api_keys and self.api_keys.configured:
            log.info("API keys are on: %s", self.api_keys.describe())
        elif self.api_keys:
            log.info("API keys are off: whoever reaches this server may use it. BATON_API_KEYS turns them on")
        log.info("Admin keys, for %s: %s", ADMIN_PREFIX, self.admin_keys.describe() or "none, so it is closed")

    async def follow_files(self) -> None:
        """A server's duty: it never returns."""
        if self.api_keys:
            await self.api_keys.follow_files()
        await asyncio.Event().wait()

    def guard(self, app: ASGIApp) -> ASGIApp:
        """Middleware that stands before every route, WebSockets included."""

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            path, headers = scope["path"], Headers(scope=scope)
            if path.startswith(ADMIN_PREFIX):  # It is rarely used, so an idle server is spared following its files.
                await self.admin_keys.refresh()
            try:
                scope[CALLER] = caller = self._authenticate(scope, headers)
            except RequestError as error:
                return await error_response(error, path)(scope, receive, send)
            current_context().owner = caller.tenant
            await app(scope, receive, send)

        return guarded

    def _authenticate(self, scope: Scope, headers: Headers) -> Caller:
        path, bearer = scope["path"], _bearer(headers)
        if path.startswith(ADMIN_PREFIX):
            client = (scope.get("client") or ["an unknown address"])[0]
            if bearer not in self.admin_keys:
                log.warning("Refused %.200s to %s, which sent no valid admin key", path, client)
                raise RequestError("unauthorized", _NEEDS_ADMIN_KEY)
            log.warning("The admin key was used for %.200s, from %s", path, client)  # so that usual levels keep it
            return Caller()
        is_open = path in OPEN_PATHS or self._is_open(path)
        sent = [each for each in (bearer, headers.get("x-api-key", "").encode("latin-1").strip()) if each]
        key = b""
        if self.token:
            if not is_open and not self.token.admits(headers):
                raise RequestError("unauthorized", _NEEDS_TOKEN)
        elif self.api_keys and self.api_keys.configured:
            if not (key := next((each for each in sent if each in self.api_keys), b"")) and not is_open:
                raise RequestError("unauthorized", _NEEDS_KEY)
        elif refusal := self._origins.refusal(headers):
            raise RequestError("forbidden", refusal)
        return Caller(key, frozenset(sent), self._secret)


def _bearer(headers: Headers) -> bytes:
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return given.strip() if scheme.lower() == b"bearer" else b""
