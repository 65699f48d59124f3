"""The types that a tool's schema allows for a parameter.

The XML formats write a string without quotes, so only the schema says whether `5` is a number or a string.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

# The characters that JSON of each type, or Python's literal for it, may begin with.
FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tfTF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}
PYTHON_LITERALS = {"True": True, "False": False, "None": None}
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})

_TYPES = ("string", *FIRST_CHARACTERS)
_TYPE_NAMES = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array"}
_MAX_WORK = 1 << 14  # keywords and values for each schema. References may loop, and parsers run on the event loop.
_MAX_REFERENCE = 512  # characters


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]] | None:
    """Split a schema into schemas of one `type` each. Return None if it is malformed or too large.

    `$ref`, `anyOf`, `oneOf` and `allOf` are expanded, and `const` becomes `enum`. If two parts have the same keyword,
    the result has the keyword `not`, so that nobody takes it for exact.
    """
    found: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # keywords so far, and the parts still to merge
    work = 0
    while waiting:
        merged, parts = waiting.pop()
        part = parts[0] if parts else merged
        if isinstance(part, bool):
            part = {} if part else {"anyOf": []}
        if not isinstance(part, dict) or (work := work + _size(part) + _size(merged) + len(parts) + 1) > _MAX_WORK:
            return None
        if not parts:
            found += _by_type(merged)
            continue
        own = {key: value for key, value in part.items() if key not in ANNOTATIONS}
        all_of, any_of = own.pop("allOf", []), own.pop("anyOf", [True])
        if not (isinstance(all_of, list) and isinstance(any_of, list)):
            return None
        rest = [*parts[1:], *all_of]
        rest += [resolve(own.pop("$ref"), root)] if "$ref" in own else []
        rest += [{"anyOf": own.pop("oneOf")}] if "oneOf" in own else []
        if (work := work + len(any_of) * len(rest)) > _MAX_WORK:
            return None
        merged = _merge(merged, own)
        waiting += [(merged, [option, *rest] if "anyOf" in part else rest) for option in reversed(any_of)]
    return found


def _size(schema: dict[str, Any]) -> int:
    """Its keywords, and the items of those that `alternatives` goes through."""
    values = map(schema.get, ("type", "enum", "properties", "allOf", "anyOf"))
    return len(schema) + sum(len(value) for value in values if isinstance(value, list | dict))


def _merge(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged, common = first | second, first.keys() & second.keys()
    if "properties" in common and all(isinstance(each["properties"], dict) for each in (first, second)):
        merged["properties"] = first["properties"] | second["properties"]
    same_type = "type" in common and isinstance(first["type"], str) and first["type"] == second["type"]
    return merged | {"not": {}} if len(common) > same_type else merged


def allowed_types(parameters: Schema, name: str) -> set[str]:
    """A parameter that the schema does not describe may have any type."""
    schemas = [
        each["properties"][name]
        for each in alternatives(parameters, parameters) or ()
        if each["type"] == "object" and isinstance(each.get("properties"), dict) and name in each["properties"]
    ]
    found = alternatives({"anyOf": schemas or [parameters.get("additionalProperties", True)]}, parameters)
    types = {each["type"] for each in found or ()} or set(_TYPES)
    return types | {"integer"} if "number" in types else types


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    given = schema.get("type", _TYPES)
    types = [name for name in _TYPES if (name in given if isinstance(given, list | tuple) else name == given)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return [schema | {"type": name} for name in types]
    others = {key: value for key, value in schema.items() if key != "const"}
    by_type: dict[str, list[Any]] = {name: [] for name in _TYPES}
    for value in values:
        by_type[type_of(value)].append(value)
    by_type["number"] += by_type["integer"]
    return [others | {"type": name, "enum": by_type[name]} for name in types if by_type[name]]


def resolve(reference: Any, root: Schema) -> Any:
    """The part of the tool's schema that a `$ref` points to, or None."""
    if not isinstance(reference, str) or len(reference) > _MAX_REFERENCE or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return target
