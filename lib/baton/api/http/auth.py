"""Authentication: clients use an API key, admins the admin key, and routers the pool token."""

import asyncio
import hashlib
import hmac
import logging
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from baton.api.errors import error_response
from baton.api.http.caller import CALLER, Caller
from baton.api.http.headers import headers_of
from baton.config.keys import ApiKeys, read_admin_keys, read_keys
from baton.config.settings import ApiSettings
from baton.telemetry.request_context import current_context
from baton.utils.errors import BatonError, RequestError
from baton.utils.sockets import is_loopback

log = logging.getLogger(__name__)

OPEN_PATHS = frozenset({"/health", "/ready", "/metrics"})
ADMIN_PREFIX = "/admin/"
REREAD_SECONDS = 0.5
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")  # under which nobody can register a name
_MAX_HOST_CHARACTERS = 260  # the longest DNS name, with a port
_CACHED_HOSTS = 64
_SETTING = "allowed_origins (BATON_ALLOWED_ORIGINS, or the manifest's router.allowedOrigins)"

_NEEDS_KEY = "Send a valid API key, as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
_NEEDS_TOKEN = "This worker is part of a pool, and takes only the pool token, as Bearer. Call the pool's router."
_NEEDS_ADMIN_KEY = "Send the admin key, as Bearer. The server's log says at its start where that is."


class PoolToken:
    def __init__(self, token: str) -> None:
        self._token = token.strip().encode()  # HTTP trims headers, and a token from a file often ends with a newline

    def accepts(self, headers: Mapping[str, str]) -> bool:
        return hmac.compare_digest(_bearer(headers), self._token)


class KeySet:
    """The keys of one kind: those from a setting, and those from files, which may change."""

    def __init__(self, kind: str, read: Callable[[], ApiKeys], path: str | None) -> None:
        self._kind, self._read, self._path = kind, read, path
        self._salt = secrets.token_bytes(32)
        from_settings, from_files = read()
        self.configured = bool(from_settings or from_files)
        self._from_settings = self._digests(from_settings)
        self._from_files = self._last_read = self._digests(from_files)
        self._last_error = ""

    def __contains__(self, key: bytes) -> bool:
        # Only salted digests are compared, so the time taken reveals nothing about a key's text or length.
        digest = self._digest(key)
        return digest in self._from_settings or digest in self._from_files

    def describe(self) -> str:
        places = [f"{len(self._from_settings)} from the settings"] if self._from_settings else []
        return " and ".join(places + ([f"{len(self._from_files)} in {self._path}"] if self._path else []))

    def reread(self) -> None:
        """Add or remove a key only when two reads in a row agree, since one read may see a half-written file."""
        try:
            found, problem = self._digests(self._read().from_files), ""
        except BatonError as error:
            found, problem = frozenset(), str(error)
        accepted = (found & self._last_read) | (self._from_files & (found | self._last_read))
        if accepted != self._from_files:
            if accepted:
                log.info("The %ss in %s have changed: there are %d", self._kind, self._path, len(accepted))
            else:
                log.error("No %s from a file is accepted now. %s", self._kind, problem or self._last_error)
        self._from_files, self._last_read, self._last_error = accepted, found, problem

    async def refresh(self) -> None:
        """Catch up with the files now, which takes two reads."""
        for _ in range(2 if self._path else 0):
            await asyncio.to_thread(self.reread)

    async def watch_key_files(self) -> None:
        while self._path:
            await asyncio.sleep(REREAD_SECONDS)
            await asyncio.to_thread(self.reread)

    def _digests(self, keys: Iterable[str]) -> frozenset[bytes]:
        return frozenset(self._digest(key.encode()) for key in keys)

    def _digest(self, key: bytes) -> bytes:
        return hashlib.blake2b(key, key=self._salt).digest()


class OriginPolicy:
    """Decides which web pages may call a server that has no API keys.

    Any page can make a browser POST to 127.0.0.1. With DNS rebinding it can also point a name of its own there, and
    then read the responses as if they came from its own site.
    """

    def __init__(self, allowed: Collection[str], listen_host: str) -> None:
        self._allowed = frozenset(allowed)
        self._allowed_hosts = {_host_name(each) for each in allowed}
        # Off loopback, a server is reached by names that it cannot know, such as a Service's or an Ingress's.
        self._checks_host = is_loopback(listen_host)
        self._is_own_host = lru_cache(_CACHED_HOSTS)(self._check_host)

    def rejection(self, headers: Mapping[str, str]) -> str | None:
        origin, host = headers.get("origin"), headers.get("host", "")
        if "*" in self._allowed or origin in self._allowed:
            return None
        if origin is not None and not _is_own_page(origin, host, headers.get("sec-fetch-site")):
            return f"A page at {origin!r:.200} may not call this server. Add it to {_SETTING}, or set API keys."
        if self._checks_host and host and (len(host) > _MAX_HOST_CHARACTERS or not self._is_own_host(host)):
            return f"This server is not called {host!r:.200}. Add that origin to {_SETTING}, or set API keys."
        return None

    def _check_host(self, host: str) -> bool:
        name = _host_name(f"//{host}")
        return _is_private(name) or name in self._allowed_hosts


def _is_own_page(origin: str, host: str, fetch_site: str | None) -> bool:
    """A name behind TLS cannot be rebound, since the certificate would not match."""
    same_origin = fetch_site == "same-origin" or origin.partition("://")[2].lower() == host.lower()
    return same_origin and (origin.startswith("https://") or _is_private(_host_name(origin)))


def _host_name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_private(name: str) -> bool:
    """Whether the name is an address, or one that no public DNS server can answer for."""
    with suppress(ValueError):
        return bool(ip_address(name))
    return bool(name) and ("." not in name or name.endswith(_PRIVATE_SUFFIXES))


class Authenticator:
    """A server's credentials. With a `token` the server is a pool's worker, and accepts that instead of API keys."""

    def __init__(
        self, settings: ApiSettings, token: str | None = None, is_open: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`is_open` selects the paths, besides OPEN_PATHS, that need no API key."""
        self.token = None if token is None else PoolToken(token)
        self.admin_keys = KeySet("admin key", partial(read_admin_keys, settings), settings.admin_key_file)
        self.api_keys = None if self.token else KeySet("API key", partial(read_keys, settings), settings.api_keys_file)
        self._origins = OriginPolicy(settings.allowed_origins, settings.host)
        self._is_open = is_open
        self._secret = settings.required_pool_token().encode() if settings.pool_token else secrets.token_bytes(32)
        self._anonymous = Caller(secret=self._secret)

    def log_key_status(self) -> None:
        if self.api_keys and self.api_keys.configured:
            log.info("API keys are on: %s", self.api_keys.describe())
        elif self.api_keys:
            log.info("API keys are off: whoever reaches this server may use it. BATON_API_KEYS turns them on")
        log.info("Admin keys, for %s: %s", ADMIN_PREFIX, self.admin_keys.describe() or "none, so it is closed")

    async def watch_key_files(self) -> None:
        """A background task that rereads the API key files. It never returns."""
        if self.api_keys:
            await self.api_keys.watch_key_files()
        await asyncio.Event().wait()

    def guard(self, app: ASGIApp) -> ASGIApp:
        """Middleware that runs before every route, WebSockets included."""

        async def authenticate_request(scope: Scope, receive: Receive, send: Send) -> None:
            path, headers = scope["path"], headers_of(scope)
            if path.startswith(ADMIN_PREFIX):  # admin calls are rare, so their key files are read on demand
                await self.admin_keys.refresh()
            try:
                scope[CALLER] = caller = self._authenticate(scope, headers)
            except RequestError as error:
                return await error_response(error, path)(scope, receive, send)
            current_context().tenant = caller.tenant
            await app(scope, receive, send)

        return authenticate_request

    def _authenticate(self, scope: Scope, headers: Mapping[str, str]) -> Caller:
        path, bearer = scope["path"], _bearer(headers)
        if path.startswith(ADMIN_PREFIX):
            client = (scope.get("client") or ["an unknown address"])[0]
            if bearer not in self.admin_keys:
                log.warning("Refused %.200s to %s, which sent no valid admin key", path, client)
                raise RequestError("unauthorized", _NEEDS_ADMIN_KEY)
            log.warning("The admin key was used for %.200s, from %s", path, client)  # a warning, so it is always logged
            return Caller()
        sent = list(filter(None, (bearer, headers.get("x-api-key", "").encode("latin-1").strip())))
        key = b""
        if self.token:
            if not self.token.accepts(headers) and self._is_guarded(path):
                raise RequestError("unauthorized", _NEEDS_TOKEN)
        elif self.api_keys and self.api_keys.configured:
            if not (key := next((each for each in sent if each in self.api_keys), b"")) and self._is_guarded(path):
                raise RequestError("unauthorized", _NEEDS_KEY)
        elif reason := self._origins.rejection(headers):
            raise RequestError("forbidden", reason)
        return Caller(key, frozenset(sent), self._secret) if sent else self._anonymous

    def _is_guarded(self, path: str) -> bool:
        return path not in OPEN_PATHS and not self._is_open(path)


def _bearer(headers: Mapping[str, str]) -> bytes:
    scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
    return given.strip() if scheme.lower() == b"bearer" else b""
