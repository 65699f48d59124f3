"""The types that a tool's schema allows for a parameter.

The XML formats write a string without quotes, so only the schema says whether `5` is a number or a string.
"""

from collections.abc import Mapping
from typing import Any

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
_MAX_STEPS = 1024  # for each parameter, since references may loop or multiply


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def alternatives(schema: Any, root: Schema) -> list[dict[str, Any]] | None:
    """Split a schema into schemas of one `type` each. Return None if it is malformed or too large.

    `$ref`, `anyOf`, `oneOf` and `allOf` are expanded, and `const` becomes `enum`. If two parts give a keyword different
    values, the result has the keyword `not`, so that nobody takes it for exact.
    """
    found: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # keywords so far, and the parts still to merge
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        merged, parts = waiting.pop()
        if not parts:
            found += _by_type(merged)
            continue
        part, *rest = parts
        if isinstance(part, bool):
            waiting += [(merged, rest)] if part else []
            continue
        if not isinstance(part, dict):
            return None
        own = {key: value for key, value in part.items() if key not in ANNOTATIONS}
        lists = [own.pop(key, [True]) for key in ("allOf", "anyOf", "oneOf")]
        if not all(isinstance(each, list) and len(each) < _MAX_STEPS for each in lists):
            return None
        rest += lists[0] if "allOf" in part else []
        rest += [_resolve(own.pop("$ref"), root)] if "$ref" in own else []
        rest += [{"anyOf": lists[2]}] if "oneOf" in part else []
        clash = {"not": {}} if any(merged.get(key, value) != value for key, value in own.items()) else {}
        options = [[option] for option in reversed(lists[1])] if "anyOf" in part else [[]]
        waiting += [(merged | own | clash, [*option, *rest]) for option in options]
    return None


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
    by_type = {name: [each for each in values if _is_of(each, name)] for name in types}
    return [others | {"type": name, "enum": own} for name, own in by_type.items() if own]


def _is_of(value: Any, name: str) -> bool:
    return type_of(value) == name or (type_of(value), name) == ("integer", "number")


def _resolve(reference: Any, root: Schema) -> Any:
    """The part of the tool's schema that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
