"""The grammar for a whole chat completion: free reasoning, and then tool calls or constrained content."""

from collections.abc import Iterator
from typing import Any

from baton.api.input.structured_output.constraints import Constraint, Subgrammar, json_part, literal
from baton.api.input.structured_output.validation import build_grammar, check_size, dump_grammar, grammar_error
from baton.api.input.tools import Tool, Toolset
from baton.api.output.parsers import formats
from baton.api.output.parsers.formats import ChatFormat, ReasoningState, ToolCallSyntax

_TERMINALS = ["TEXT: /(?s:.+)/", r"PROSE: /[ \t\r\n]*[^ \t\r\n{](?s:.*)/"]  # PROSE cannot be mistaken for a bare call
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
_MAX_BISECTIONS = 6  # in the search for the properties of a tool that cannot be enforced


def chat_grammar(
    format: ChatFormat, reasoning: ReasoningState, toolset: Toolset, constraint: Constraint | None
) -> str | None:
    tools = toolset.callable
    if not constraint and not toolset.needs_grammar:
        return None
    if constraint:
        grammar = constraint.grammar()  # validated alone first, so that an error names the constraint's field
        if not tools and reasoning == "impossible":
            return grammar
    rules, parts = [_start(reasoning), *_TERMINALS], []
    if reasoning != "impossible":
        rules += [_up_to("think", format, formats.THINK), _up_to("thought", format, formats.END_THINK, "TEXT?")]
    if constraint:
        parts.append(constraint.part() | {"name": "constrained"})
    if tools and format.calls:
        check_size(dump_grammar([tool.parameters or {} for tool in tools], "tools"), "tools")
        parts += [_arguments(tool) | {"name": f"tool{number}"} for number, tool in enumerate(tools)]
        rules += _call_rules(format, format.calls, tools)
        rules += _content_rules(format, format.calls, toolset, constrained=constraint is not None)
    else:
        rules.append("answer: @constrained")
    param = constraint.param if constraint and not tools else "tools"
    return build_grammar([{"lark_grammar": "\n".join(rules)}, *parts], param, "this")


def _start(reasoning: ReasoningState) -> str:
    thought = f"thought {literal(formats.AFTER_THINKING)}"
    lead = {"possible": f"(think {thought})?", "begun": thought, "impossible": ""}[reasoning]
    return f"start: {lead} answer"


def _up_to(name: str, format: ChatFormat, marker: str, before: str = "") -> str:
    """A rule that ends with the marker's first appearance."""
    if marker in format.tokens:
        return f"{name}: {before} <[{format.tokens[marker]}]>"
    return f"{name}[lazy]: {before} {literal(marker)}"


def _call_rules(format: ChatFormat, syntax: ToolCallSyntax, tools: list[Tool]) -> list[str]:
    """The rule `call` matches all that follows a start marker."""
    edge = "" if syntax.bare else "\n"
    heads = (literal(f'{edge}{{"name": "{tool.name}", "{syntax.arguments_key}": ') for tool in tools)
    functions = " | ".join(f"{head} @tool{number}" for number, head in enumerate(heads))
    rules = [_up_to("opener", format, syntax.start), f"function: ({functions}) {literal('}' + edge)}"]
    if syntax.bare:
        return [*rules, "call: function"]
    return [*rules, _up_to("closer", format, syntax.end), "call: function closer"]


def _content_rules(format: ChatFormat, syntax: ToolCallSyntax, toolset: Toolset, constrained: bool) -> list[str]:
    if syntax.bare:  # Llama's templates reject a history with two calls in one turn
        calls, text, free = "opener? call", "PROSE?", "calls | lead call | PROSE?"
    elif toolset.parallel:
        calls, text, free = r'opener call ("\n" opener call)*', "TEXT?", "(lead call)* TEXT?"
    else:
        calls, text, free = "opener call", "TEXT?", "lead call | TEXT?"
    answer = "calls" if toolset.choice == "required" else "calls | @constrained" if constrained else free
    return [f"answer: {answer}", f"calls: {calls}", _up_to("lead", format, syntax.start, text)]


def _arguments(tool: Tool) -> Subgrammar:
    """The grammar of a tool's arguments. If the tool is not strict, it enforces as much of the schema as it can."""
    schema = _forbid_extra_properties({"type": "object"} | (tool.parameters or {"properties": {}}))
    if tool.strict:
        build_grammar([json_part(schema)], "tools", f"the parameters of {tool.name!r}, which is strict,")
        return json_part(schema)
    return next(filter(_is_usable, _relaxations(schema)), json_part({"type": "object"}))


def _is_usable(part: Subgrammar) -> bool:
    return not grammar_error(dump_grammar([part], "tools"), "tools")


def _relaxations(schema: dict[str, Any]) -> Iterator[Subgrammar]:
    yield json_part(schema)
    yield json_part(schema, lenient=True)
    if isinstance(properties := schema.get("properties"), dict):
        yield _enforcing(schema, _enforceable(schema, list(properties), _MAX_BISECTIONS))
        yield _enforcing(schema, [])


def _enforcing(schema: dict[str, Any], names: list[str]) -> Subgrammar:
    """Enforce only the named properties. The others may have any value."""
    relaxed: dict[str, Any] = {key: schema[key] for key in ("required", "$defs", "definitions") if key in schema}
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        relaxed["additionalProperties"] = False
    properties = dict.fromkeys(schema["properties"], True) | {name: schema["properties"][name] for name in names}
    return json_part(relaxed | {"type": "object", "properties": properties}, lenient=True)


def _enforceable(schema: dict[str, Any], names: list[str], depth: int) -> list[str]:
    """Find by bisection the properties that llguidance can enforce."""
    if _is_usable(_enforcing(schema, names)):
        return names
    if len(names) < 2 or not depth:
        return []
    middle = len(names) // 2
    return _enforceable(schema, names[:middle], depth - 1) + _enforceable(schema, names[middle:], depth - 1)


def _forbid_extra_properties(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema allows unlisted properties by default, but the tool's function would not accept them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    if plain and all(isinstance(name, str) and name in schema["properties"] for name in required):
        return schema | {"additionalProperties": False}
    return schema
