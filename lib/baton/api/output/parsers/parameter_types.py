"""The types that a tool's schema allows for a parameter.

The XML formats write a string without quotes, so only the schema says whether `5` is a number or a string.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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
# The characters that may follow the first one in JSON. With any other, the text is surely a string.
SECOND_CHARACTERS = {"[": ' \t\r\n]["{-0123456789tfn', "{": ' \t\r\n}"'}
PYTHON_LITERALS = {"True": True, "False": False, "None": None}
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})

_TYPES = ("string", *FIRST_CHARACTERS)
_TYPE_NAMES = {str: "string", type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array"}
_MAX_WORK = 1 << 14  # keywords and values for each schema. References may loop, and parsers run on the event loop.
_MAX_REQUEST_WORK = 1 << 16  # the same, for all that a request's parsers look up
_MAX_REFERENCE = 512  # characters
_ANY_RULES = {"not", "if"}
_NUMBER_RULES = _ANY_RULES | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SCALAR_RULES = {"null": _ANY_RULES, "boolean": _ANY_RULES, "integer": _NUMBER_RULES, "number": _NUMBER_RULES}


@dataclass
class WorkBudget:
    left: int

    def spend(self, work: int) -> bool:
        self.left -= work
        return self.left >= 0


@dataclass(frozen=True)
class ParameterType:
    """Decides whether a value's text is JSON or a string."""

    types: frozenset[str]
    open_types: frozenset[str]  # those that are not limited to `scalars`, without "string"
    scalars: frozenset[str] = frozenset()  # the JSON of the other values in an `enum`
    strings: frozenset[str] = frozenset()  # those in an `enum`. They are strings even if they look like JSON.

    @classmethod
    def of(cls, branches: list[dict[str, Any]]) -> "ParameterType":
        listed = [each for each in branches if is_plain_scalar(each) and "enum" in each]
        scalars = frozenset(json.dumps(value) for each in listed for value in each["enum"])
        strings = frozenset(value for each in branches if each["type"] == "string" for value in each.get("enum", ()))
        open_types = {each["type"] for each in branches if not (is_plain_scalar(each) and "enum" in each)} - {"string"}
        open_types |= {"integer"} if "number" in open_types else set()
        return cls(frozenset(each["type"] for each in branches), frozenset(open_types), scalars, strings - scalars)

    def is_string(self, text: str, value: Any) -> bool:
        """`value` is the text read as JSON."""
        if "string" not in self.types:
            return False
        return text in self.strings or not (type_of(value) in self.open_types or json.dumps(value) in self.scalars)


ANY_TYPE = ParameterType(frozenset(_TYPES), frozenset(FIRST_CHARACTERS))


class ParameterTypes:
    """The types of a request's parameters. Each is worked out once, and has any type if that takes too much work."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools, self._budget = tools, WorkBudget(_MAX_REQUEST_WORK)
        self._schemas: dict[str, dict[str | None, list[Any]]] = {}  # by tool and name. None is any other name.
        self._types: dict[tuple[str, str | None], ParameterType] = {}

    def has(self, tool: str, name: str) -> bool:
        return name in self._schemas_of(tool, self._budget)

    def of(self, tool: str, name: str) -> ParameterType:
        return self._type(tool, name if self.has(tool, name) else None, self._budget)

    def prepare(self, tool: str) -> None:
        """Work out all of a tool's types now, with no bound for the request. It blocks."""
        for name in self._schemas_of(tool, None):
            self._type(tool, name, None)

    def _schemas_of(self, tool: str, budget: WorkBudget | None) -> dict[str | None, list[Any]]:
        if tool not in self._schemas:
            self._schemas[tool] = _by_name(alternatives(self._tools[tool], self._tools[tool], budget) or ())
        return self._schemas[tool]

    def _type(self, tool: str, name: str | None, budget: WorkBudget | None) -> ParameterType:
        if (tool, name) not in self._types:
            schemas = self._schemas[tool][name]
            found = alternatives(schemas[0] if len(schemas) == 1 else {"anyOf": schemas}, self._tools[tool], budget)
            self._types[tool, name] = ParameterType.of(found) if found else ANY_TYPE
        return self._types[tool, name]


def _by_name(branches: Iterable[dict[str, Any]]) -> dict[str | None, list[Any]]:
    schemas: dict[str | None, list[Any]] = {None: []}
    for each in branches:
        if each["type"] == "object":
            schemas[None].append(each.get("additionalProperties", True))
            for name, schema in each["properties"].items() if isinstance(each.get("properties"), dict) else ():
                schemas.setdefault(name, []).append(schema)
    return schemas


def is_plain_scalar(branch: dict[str, Any]) -> bool:
    """Whether it is null, a boolean or a number that no keyword limits, other than `enum`."""
    return branch["type"] in _SCALAR_RULES and _SCALAR_RULES[branch["type"]].isdisjoint(branch)


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "object")


def alternatives(schema: Any, root: Schema, shared: WorkBudget | None = None) -> list[dict[str, Any]] | None:
    """Split a schema into schemas of one `type` each. Return None if it is malformed or too large.

    `$ref`, `anyOf`, `oneOf` and `allOf` are expanded, and `const` becomes `enum`. If two parts have the same keyword,
    the result has the keyword `not`, so that nobody takes it for exact.
    """
    found: list[dict[str, Any]] = []
    waiting: list[tuple[dict[str, Any], list[Any]]] = [({}, [schema])]  # keywords so far, and the parts still to merge
    budget = WorkBudget(_MAX_WORK)

    def spend(work: int) -> bool:
        return budget.spend(work) and (shared is None or shared.spend(work))

    while waiting:
        merged, parts = waiting.pop()
        part = parts[0] if parts else merged
        if isinstance(part, bool):
            part = {} if part else {"anyOf": []}
        if not isinstance(part, dict) or not spend(_size(part) + _size(merged) + len(parts) + 1):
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
        if not spend(len(any_of) * len(rest)):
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


def _by_type(schema: dict[str, Any]) -> list[dict[str, Any]]:
    given = schema.get("type", _TYPES)
    types = [name for name in _TYPES if (name in given if isinstance(given, list | tuple) else name == given)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    others = {key: value for key, value in schema.items() if key not in ("const", "enum")}
    if not isinstance(values, list):
        return [others | {"type": name} for name in types]
    by_type: dict[str, list[Any]] = {name: [] for name in _TYPES}
    for value in values:
        by_type["integer" if isinstance(value, float) and value.is_integer() else type_of(value)].append(value)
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
