"""Parses and validates a JSON body in bounded memory. Each error names its field."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from baton.api.errors import invalid
from baton.utils.errors import RequestError

MAX_DEPTH = 64
MAX_ITEMS = 1 << 18  # strings, lists and objects, each of which takes twenty times its text once it is parsed
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
TOO_MANY_ITEMS = f"more than {MAX_ITEMS} strings, lists and objects"
_ITEM_TYPES = frozenset({str, list, dict})

Schema = TypeVar("Schema", bound=BaseModel)


def parse(body: bytearray, schema: type[Schema]) -> tuple[Schema, int]:
    """Return the validated body, and roughly how many values it has."""
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        items, values = count_items(text)
        if items > MAX_ITEMS:
            raise RequestError("request_too_large", f"The body has {TOO_MANY_ITEMS}.")
        # NaN and lone surrogates get through here, so that the checks below can name their field.
        fields = load(text, values)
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
        return schema.model_validate(fields), values
    except ValidationError as error:
        detail = error.errors(include_url=False)[0]
        path = ".".join(str(step) for step in detail["loc"] if step != "[key]")
        raise invalid(path, detail["msg"].removeprefix("Value error, ")) from None


def count_items(text: str) -> tuple[int, int]:
    """Count the strings, lists and objects of JSON text (up to MAX_ITEMS) and its commas, without parsing it."""
    between_quotes = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_ITEMS + 2)
    outside = "".join(between_quotes[::2])
    return len(between_quotes) // 2 + outside.count("[") + outside.count("{"), outside.count(",")


def load(text: str, values: int) -> Any:
    if values <= MAX_ITEMS:
        return json.loads(text)
    # The C parser holds the GIL, which stalls every stream, until it ends or calls a Python function.
    return json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))


def check_value(value: Any, param: str, depth: int = 1) -> None:
    """Reject deep nesting, and strings that are not valid Unicode."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(param, "holds a lone surrogate") from None
    elif isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise invalid(param, _TOO_DEEP)
        for item in value if isinstance(value, list) else (*value, *value.values()):
            if type(item) in _ITEM_TYPES:
                check_value(item, param, depth + 1)
