"""JSON schemas as pydantic and zod write them, less what llguidance refuses needlessly."""

from typing import Any

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and then as a 64-bit integer
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def simplified(schema: dict[str, Any]) -> dict[str, Any]:
    """Whatever matches the result matches the schema."""
    return {keyword: _value(keyword, value) for keyword, value in schema.items() if not _is_idle(keyword, value)}


def _is_idle(keyword: str, value: Any) -> bool:
    if keyword == "format":  # any other is only an annotation
        return value not in _FORMATS
    if keyword == "propertyNames":
        return value in (True, {}, {"type": "string"})
    return keyword == "uniqueItems" and value is False


def _value(keyword: str, value: Any) -> Any:
    if keyword in _HOLD_SCHEMAS:
        return list(map(_inner, value)) if isinstance(value, list) else _inner(value)
    if keyword in _NAME_SCHEMAS and isinstance(value, dict):
        return {name: _inner(each) for name, each in value.items()}
    if keyword in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
        return max(value, -_LARGEST_BOUND)
    if keyword in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
        return min(value, _LARGEST_BOUND)
    return value


def _inner(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return False if schema.get("not") in (True, {}) else simplified(schema)
