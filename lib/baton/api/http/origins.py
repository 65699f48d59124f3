"""Which web pages may call a server that has no keys. It is pure.

Any page can make a browser POST to 127.0.0.1. By DNS rebinding it can also point a name of its own there, and then
read the replies as if they came from its own site.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from baton.utils.sockets import is_loopback

_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")  # under which nobody can register a name
_MAX_HOST_CHARACTERS = 260  # the longest DNS name, with a port
_CACHED_HOSTS = 64
_SETTING = "allowed_origins (BATON_ALLOWED_ORIGINS, or the manifest's router.allowedOrigins)"


class OriginPolicy:
    def __init__(self, allowed: Collection[str], listen_host: str) -> None:
        self._allowed = frozenset(allowed)
        self._allowed_hosts = {_host_name(each) for each in allowed}
        # Elsewhere a server is called by names that it cannot know, such as a Service's or an Ingress's.
        self._checks_host = is_loopback(listen_host)
        self._is_own_host = lru_cache(_CACHED_HOSTS)(self._check_host)

    def refusal(self, headers: Headers) -> str | None:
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
    """A name behind TLS cannot be rebound, since the certificate would not fit."""
    same_origin = fetch_site == "same-origin" or origin.partition("://")[2].lower() == host.lower()
    return same_origin and (origin.startswith("https://") or _is_private(_host_name(origin)))


def _host_name(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_private(name: str) -> bool:
    """Whether no stranger's DNS server answers for it."""
    with suppress(ValueError):
        return bool(ip_address(name))
    return bool(name) and ("." not in name or name.endswith(_PRIVATE_SUFFIXES))
