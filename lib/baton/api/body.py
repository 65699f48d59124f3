"""Reading a request's JSON body, within bounds, so that each fault is reported with its field."""

import asyncio
import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request

from baton.api.errors import invalid
from baton.core.errors import RequestError

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 64
_PARSE_INLINE_BYTES = 32 << 10  # up to here, parsing costs less than the trip to a thread
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"

Schema = TypeVar("Schema", bound=BaseModel)


async def read_body(request: Request, schema: type[Schema]) -> tuple[Schema, int]:
    """Return the body's size too."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise RequestError("request_too_large", f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise RequestError("invalid_request", "The body was cut short.") from None
    inline = len(body) <= _PARSE_INLINE_BYTES
    return _parse(body, schema) if inline else await asyncio.to_thread(_parse, body, schema), len(body)


def _parse(body: bytearray, schema: type[Schema]) -> Schema:
    try:
        fields = json.loads(body)  # it lets NaN and lone surrogates through, to be refused by name below
    except RecursionError:
        raise RequestError("invalid_request", f"The body {_TOO_DEEP}.") from None
    except ValueError as error:
        raise RequestError("invalid_request", f"The body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("invalid_request", "The body must be a JSON object.")
    for name, value in fields.items():
        check_value(name, "body")
        check_value(value, name)
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        fault = error.errors(include_url=False)[0]
        path = ".".join(str(step) for step in fault["loc"] if step != "[key]")
        raise invalid(path, fault["msg"].removeprefix("Value error, ")) from None


def check_value(value: Any, param: str, depth: int = 1) -> None:
    """Refuse deep nesting, and strings that are not Unicode text."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(param, "holds a lone surrogate") from None
    elif isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise invalid(param, _TOO_DEEP)
        for item in value if isinstance(value, list) else (*value, *value.values()):
            if type(item) is not int:
                check_value(item, param, depth + 1)
