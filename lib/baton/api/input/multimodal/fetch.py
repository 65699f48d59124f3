"""Fetches remote images and videos, only from the allowed hosts."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp
from yarl import URL

from baton.api.input.multimodal.attachments import MAX_MEDIA_BYTES
from baton.utils.errors import RequestError

FETCH_SECONDS = 20  # for all of a request's files
MAX_REDIRECTS = 5
_REDIRECTS = {301, 302, 303, 307, 308}


def is_allowed(url: URL, hosts: Sequence[str]) -> bool:
    """An entry without a port allows only the scheme's default port."""
    if url.scheme not in ("http", "https") or not url.raw_host or url.user or url.password:
        return False
    host = f"[{url.raw_host}]" if ":" in url.raw_host else url.raw_host
    spellings = [f"{host}:{url.port}", *[host] * url.is_default_port()]
    entries = [entry.lower() for entry in hosts]
    return any(it == entry or (entry[:2] == "*." and it.endswith(entry[1:])) for entry in entries for it in spellings)


async def fetch_all(urls: list[str], hosts: Sequence[str], on_bytes: Callable[[int], None]) -> dict[str, bytes]:
    """`on_bytes` is called with the size of each chunk, and may raise to stop the download."""
    total = 0

    def count(size: int) -> None:
        nonlocal total
        if (total := total + size) > MAX_MEDIA_BYTES:
            raise _fetch_error(f"a request's images and videos may have {MAX_MEDIA_BYTES >> 20} MiB in all")
        on_bytes(size)

    jar, headers = aiohttp.DummyCookieJar(), {"Accept-Encoding": "identity"}
    try:
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(cookie_jar=jar, headers=headers, auto_decompress=False) as http,
            asyncio.TaskGroup() as tasks,
        ):
            fetches = {url: tasks.create_task(_fetch(http, url, hosts, count)) for url in urls}
    except TimeoutError:
        raise _fetch_error(f"it took more than {FETCH_SECONDS} s") from None
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return {url: task.result() for url, task in fetches.items()}


async def _fetch(http: aiohttp.ClientSession, text: str, hosts: Sequence[str], count: Callable[[int], None]) -> bytes:
    try:
        url = URL(text)
        for _ in range(MAX_REDIRECTS + 1):
            if not is_allowed(url, hosts):
                raise _fetch_error(f"the host {url.host!r:.200} is not among this server's mediaHosts. Send a data URL")
            async with http.get(url, allow_redirects=False) as response:
                if response.status in _REDIRECTS:
                    url = url.join(URL(response.headers.get("Location", "")))
                    continue
                if response.status != 200:
                    raise _fetch_error(f"{url.host} returned status {response.status}")
                content = bytearray()
                async for chunk in response.content.iter_any():
                    count(len(chunk))
                    content += chunk
                return bytes(content)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise _fetch_error(f"its URL is malformed or unreachable ({type(error).__name__})") from None
    raise _fetch_error(f"it is redirected more than {MAX_REDIRECTS} times")


def _fetch_error(reason: str) -> RequestError:
    return RequestError("invalid_request", f"An image or video cannot be fetched: {reason}.")
