"""The status page. Its files hold no data, so they need no key: the scripts send one with each call."""

import hashlib
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, HTTPException, Request, Response

_FILES_PREFIX = "/status/static/"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",  # so a key cannot reach a URL, even if a script has failed
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next line, the browser refuses to parse any string as markup
    "trusted-types 'none'",
]
_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old and new modules
}


class _File:
    def __init__(self, content: bytes, media_type: str) -> None:
        self._content, self._media_type = content, media_type
        self._headers = _HEADERS | {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}

    def reply(self, request: Request) -> Response:
        if request.headers.get("if-none-match") == self._headers["etag"]:
            return Response(status_code=304, headers=self._headers)
        return Response(self._content, headers=self._headers, media_type=self._media_type)


def is_page_file(path: str) -> bool:
    return path == "/" or path.startswith(_FILES_PREFIX)


def add_page(app: FastAPI) -> None:
    """The files are read now, so no request's path ever reaches the file system."""
    served = {
        each.name: _File(each.read_bytes(), media_type)
        for each in files(__name__).joinpath("static").iterdir()
        if (media_type := _TYPES.get(PurePath(each.name).suffix))
    }
    index = served.pop("index.html")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page(request: Request) -> Response:
        return index.reply(request)

    @app.api_route(_FILES_PREFIX + "{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def static(request: Request, name: str) -> Response:
        if name not in served:
            raise HTTPException(404)
        return served[name].reply(request)
