"""A request's headers as a dict, which the middleware and the routes share."""

from starlette.types import Scope

_HEADERS = "baton.headers"  # scope key


def headers_of(scope: Scope) -> dict[str, str]:
    """The names are in lower case. Of a repeated header the first counts, as in Starlette."""
    headers: dict[str, str] | None = scope.get(_HEADERS)
    if headers is None:
        headers = scope[_HEADERS] = {}
        for name, value in scope["headers"]:
            headers.setdefault(name.decode("latin-1"), value.decode("latin-1"))
    return headers
