"""The grammar of a tool's arguments, as JSON or in the model's XML."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from baton.api.errors import invalid
from baton.api.input.structured_output.constraints import Subgrammar, json_part
from baton.api.input.structured_output.validation import build_grammar, dump_grammar, grammar_error
from baton.api.input.structured_output.xml_grammar import UnenforceableSchemaError, xml_part
from baton.api.input.tools import Tool
from baton.api.output.parsers.formats import ChatFormat

_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
_MAX_BISECTIONS = 6  # in the search for the properties of a tool that cannot be enforced

_Build = Callable[[dict[str, Any], bool], Subgrammar]  # from a schema, and whether to skip what cannot be enforced


def arguments_grammar(tool: Tool, format: ChatFormat) -> Subgrammar:
    """If the tool is not strict, the grammar enforces as much of the schema as it can."""
    schema = _forbid_extra_properties({"type": "object"} | (tool.parameters or {"properties": {}}))
    as_xml = partial(xml_part, format, format.calls.xml) if format.calls and format.calls.xml else None
    if tool.strict:
        what = f"the parameters of {tool.name!r}, which is strict,"
        build_grammar([part := json_part(schema)], "tools", what)
        if as_xml:
            try:
                build_grammar([part := as_xml(schema, False)], "tools", what)
            except UnenforceableSchemaError as error:
                raise invalid("tools", f"{what} cannot be enforced in this model's XML format: {error}") from None
        return part
    build: _Build = as_xml or json_part
    return next(filter(None, _relaxations(build, schema)), None) or build({"type": "object"}, True)


def _usable(build: _Build, schema: dict[str, Any], lenient: bool) -> Subgrammar | None:
    try:
        part = build(schema, lenient)
    except UnenforceableSchemaError:
        return None
    return None if grammar_error(dump_grammar([part], "tools"), "tools") else part


def _relaxations(build: _Build, schema: dict[str, Any]) -> Iterator[Subgrammar | None]:
    yield _usable(build, schema, False)
    yield _usable(build, schema, True)
    if isinstance(properties := schema.get("properties"), dict):
        yield _enforcing(build, schema, _enforceable(build, schema, list(properties), _MAX_BISECTIONS))
        yield _enforcing(build, schema, [])


def _enforcing(build: _Build, schema: dict[str, Any], names: list[str]) -> Subgrammar | None:
    """Enforce only the named properties. The others may have any value."""
    relaxed: dict[str, Any] = {key: schema[key] for key in ("required", "$defs", "definitions") if key in schema}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        relaxed["additionalProperties"] = False
    properties = dict.fromkeys(schema["properties"], True) | {name: schema["properties"][name] for name in names}
    return _usable(build, relaxed | {"type": "object", "properties": properties}, True)


def _enforceable(build: _Build, schema: dict[str, Any], names: list[str], depth: int) -> list[str]:
    """Find by bisection the properties that llguidance can enforce."""
    if _enforcing(build, schema, names):
        return names
    if len(names) < 2 or not depth:
        return []
    middle = len(names) // 2
    return [name for half in (names[:middle], names[middle:]) for name in _enforceable(build, schema, half, depth - 1)]


def _forbid_extra_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows unlisted properties by default, but the tool's function would not accept them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema
