"""One grammar for a whole turn: free reasoning, and then calls or a constrained answer."""

from collections.abc import Iterator
from typing import Any

from baton.api.input.structured_output.checks import check_size, fault_of
from baton.api.input.structured_output.constraints import (
    Constraint,
    Part,
    checked,
    json_part,
    lark_part,
    literal,
    serialised,
)
from baton.api.input.tools import Tool, Toolset
from baton.api.output.parsers.formats import AFTER_THINKING, END_THINK, THINK, ChatFormat, Reasoning, ToolCallSyntax

_TERMINALS = ["TEXT: /(?s:.+)/", r"PROSE: /[ \t\r\n]*[^ \t\r\n{](?s:.*)/"]  # prose cannot pass for a bare call
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
_HALVINGS = 6  # in search of a tool's faulty properties


def turn_grammar(form: ChatFormat, reasoning: Reasoning, toolset: Toolset, constraint: Constraint | None) -> str | None:
    tools = toolset.callable
    if not constraint and not toolset.needs_grammar:
        return None
    if constraint:
        alone = constraint.grammar()  # so that a fault of its own is reported as such
        if not tools and reasoning == "impossible":
            return alone
    rules, parts = [_start(reasoning), *_TERMINALS], []
    if reasoning != "impossible":
        rules += [_up_to("think", form, THINK), _up_to("thought", form, END_THINK, "TEXT?")]
    if constraint:
        parts.append(constraint.part() | {"name": "constrained"})
    if tools and form.calls:
        check_size(serialised([tool.parameters or {} for tool in tools], "tools"), "tools")
        parts += [_arguments(tool) | {"name": f"tool{number}"} for number, tool in enumerate(tools)]
        rules += _call_rules(form, form.calls, tools)
        rules += _answer_rules(form, form.calls, toolset, constrained=constraint is not None)
    else:
        rules.append("answer: @constrained")
    param = constraint.param if constraint and not tools else "tools"
    return checked([lark_part("\n".join(rules)), *parts], param, "this")


def _start(reasoning: Reasoning) -> str:
    thought = f"thought {literal(AFTER_THINKING)}"
    lead = {"possible": f"(think {thought})?", "begun": thought, "impossible": ""}[reasoning]
    return f"start: {lead} answer"


def _up_to(name: str, form: ChatFormat, marker: str, before: str = "") -> str:
    """A rule that ends with the marker's first appearance."""
    if marker in form.tokens:
        return f"{name}: {before} <[{form.tokens[marker]}]>"
    return f"{name}[lazy]: {before} {literal(marker)}"


def _call_rules(form: ChatFormat, syntax: ToolCallSyntax, tools: list[Tool]) -> list[str]:
    """`call` is all that follows an opener."""
    edge = "" if syntax.bare else "\n"
    heads = (literal(f'{edge}{{"name": "{tool.name}", "{syntax.arguments_key}": ') for tool in tools)
    functions = " | ".join(f"{head} @tool{number}" for number, head in enumerate(heads))
    rules = [_up_to("opener", form, syntax.opener), f"function: ({functions}) {literal('}' + edge)}"]
    if syntax.bare:
        return [*rules, "call: function"]
    return [*rules, _up_to("closer", form, syntax.closer), "call: function closer"]


def _answer_rules(form: ChatFormat, syntax: ToolCallSyntax, toolset: Toolset, constrained: bool) -> list[str]:
    if syntax.bare:  # Llama's templates refuse a history with two calls in one turn
        calls, text, free = "opener? call", "PROSE?", "calls | lead call | PROSE?"
    elif toolset.parallel:
        calls, text, free = r'opener call ("\n" opener call)*', "TEXT?", "(lead call)* TEXT?"
    else:
        calls, text, free = "opener call", "TEXT?", "lead call | TEXT?"
    answer = "calls" if toolset.choice == "required" else "calls | @constrained" if constrained else free
    return [f"answer: {answer}", f"calls: {calls}", _up_to("lead", form, syntax.opener, text)]


def _arguments(tool: Tool) -> Part:
    """A tool that is not strict is held to as much of its schema as can be enforced."""
    schema = _closed({"type": "object"} | (tool.parameters or {"properties": {}}))
    if tool.strict:
        checked([json_part(schema)], "tools", f"the parameters of {tool.name!r}, which is strict,")
        return json_part(schema)
    return next(filter(_is_usable, _ever_looser(schema)), json_part({"type": "object"}))


def _is_usable(part: Part) -> bool:
    return not fault_of(serialised([part], "tools"), "tools")


def _ever_looser(schema: dict[str, Any]) -> Iterator[Part]:
    yield json_part(schema)
    yield json_part(schema, lenient=True)
    if isinstance(properties := schema.get("properties"), dict):
        yield _holding(schema, _sound(schema, list(properties), _HALVINGS))
        yield _holding(schema, [])


def _holding(schema: dict[str, Any], names: list[str]) -> Part:
    """The properties of other names may have any value."""
    outline: dict[str, Any] = {key: schema[key] for key in ("required", "$defs", "definitions") if key in schema}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        outline["additionalProperties"] = False
    properties = dict.fromkeys(schema["properties"], True) | {name: schema["properties"][name] for name in names}
    return json_part(outline | {"type": "object", "properties": properties}, lenient=True)


def _sound(schema: dict[str, Any], names: list[str], halvings: int) -> list[str]:
    """Those of the properties that can be enforced."""
    if _is_usable(_holding(schema, names)):
        return names
    if len(names) < 2 or not halvings:
        return []
    middle = len(names) // 2
    return _sound(schema, names[:middle], halvings - 1) + _sound(schema, names[middle:], halvings - 1)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema that lists its arguments allows others too, but the function behind it would not take them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema
