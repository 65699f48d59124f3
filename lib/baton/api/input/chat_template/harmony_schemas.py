"""Rewrites tools' schemas into the keywords that openai-harmony renders.

The library reads `type`, `properties`, `items`, `oneOf`, `nullable` and an `enum` of strings. It shows `$ref`, `anyOf`,
`allOf` and a schema without a `type` as `any`. It prints a list of types as it is, and ignores the keywords beside it.
"""

import json
from typing import Any

from baton.api.input.chat_template.messages import ToolSchema
from baton.api.output.parsers.parameter_types import resolve

MAX_DEPTH = 32  # schemas within schemas
MAX_INLINED_FOR_TOOL, MAX_INLINED = 1 << 16, 1 << 18  # characters of the definitions, counted at each use

_Schema = dict[str, Any]
_NULL: _Schema = {"type": ["null"]}
_ANNOTATIONS = ("title", "description", "default", "examples")


def renderable_tools(tools: list[ToolSchema]) -> list[ToolSchema]:
    rewritten, left = [], MAX_INLINED
    for tool in tools:
        if isinstance(parameters := tool["function"].get("parameters"), dict):
            rewriter = _Rewriter(parameters, min(left, MAX_INLINED_FOR_TOOL))
            tool = tool | {"function": tool["function"] | {"parameters": rewriter.rewrite(parameters, (parameters,))}}
            left -= rewriter.inlined
        rewritten.append(tool)
    return rewritten


class _Rewriter:
    def __init__(self, root: _Schema, limit: int) -> None:
        self.inlined = 0
        self._root, self._limit = root, limit

    def rewrite(self, schema: Any, path: tuple[Any, ...]) -> _Schema:
        """`path` has the schemas from the root down to this one."""
        if not isinstance(schema, dict):
            return {}
        if len(path) > MAX_DEPTH:
            return _outline(schema)

        def inner(part: Any) -> _Schema:
            return self.rewrite(part, (*path, part))

        result = {key: schema[key] for key in (*_ANNOTATIONS, "type", "enum", "required", "nullable") if key in schema}
        if "const" in schema:
            result["enum"] = [schema["const"]]
        if isinstance(properties := schema.get("properties"), dict):
            result["properties"] = {name: _as_property(inner(each)) for name, each in properties.items()}
        if "items" in schema:
            result["items"] = inner(schema["items"])
        parts = [self._definition(schema["$ref"], path)] if "$ref" in schema else []
        result = _merge([*parts, *map(inner, _list(schema, "allOf")), result])
        options = [inner(each) for each in _list(schema, "anyOf") + _list(schema, "oneOf")]
        if "properties" in result:  # The options can only add optional properties to it.
            result = _merge([*({"properties": each.get("properties", {})} for each in options), result])
        elif any(each.keys() & {"type", "oneOf"} for each in options):
            return _union(result, options)
        return _typed(result)

    def _definition(self, reference: Any, path: tuple[Any, ...]) -> _Schema:
        if not isinstance(target := resolve(reference, self._root), dict):
            return {}
        if self.inlined >= self._limit or any(target is each for each in path):
            return _outline(target)
        self.inlined += len(json.dumps(target, ensure_ascii=False))
        return {key: value for key, value in self.rewrite(target, (*path, target)).items() if key != "title"}


def _list(schema: _Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _outline(schema: _Schema) -> _Schema:
    """Only its type, such as `object`."""
    name = schema.get("type")
    return {"type": [name]} if name in ("object", "string", "integer", "number", "boolean") else {}


def _merge(parts: list[_Schema]) -> _Schema:
    """A later part's keyword wins. Properties add up."""
    merged = {key: value for part in parts for key, value in part.items()}
    if "properties" in merged:
        merged["properties"] = {name: each for part in parts for name, each in part.get("properties", {}).items()}
    if "required" in merged:
        merged["required"] = [name for part in parts for name in _list(part, "required")]
    return merged


def _union(schema: _Schema, options: list[_Schema]) -> _Schema:
    """One of the options, with the schema's annotations."""
    options = [inner for each in options for inner in each.get("oneOf", [each])]
    own = {key: schema[key] for key in (*_ANNOTATIONS, "nullable") if key in schema}
    return options[0] | own if len(options) == 1 else own | {"oneOf": options}


def _typed(schema: _Schema) -> _Schema:
    """Give each of `enum`, `properties` and `items` the one type under which the library shows it."""
    if "oneOf" in schema:
        return schema
    if values := _list(schema, "enum"):
        strings = [each for each in values if isinstance(each, str)]
        others = [json.dumps(each, ensure_ascii=False) for each in values if not isinstance(each, str)]
        options: list[_Schema] = [{"type": "string", "enum": strings}] * bool(strings)
        return _union(schema, options + [{"type": others}] * bool(others))
    shown = {name: key for name, key in (("object", "properties"), ("array", "items")) if key in schema}
    names = schema.get("type", list(shown))
    if not isinstance(names, list) or not (nested := [name for name in shown if name in names]):
        return schema | _NULL if names == "null" else schema
    required = _list(schema, "required")
    options = [{"type": name, shown[name]: schema[shown[name]], "required": required} for name in nested]
    rest = [name for name in names if name not in nested]
    return _union(schema, options + [{"type": rest}] * bool(rest))


def _as_property(schema: _Schema) -> _Schema:
    """The library writes `X | null` on one line, but only for a property."""
    options = schema.get("oneOf", [])
    if len(options) == 2 and _NULL in options:
        return _union(schema, [options[options[0] == _NULL]]) | {"nullable": True}
    return schema
