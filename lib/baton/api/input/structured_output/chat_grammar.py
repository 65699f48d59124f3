"""The grammar for a whole chat completion: free reasoning, and then tool calls or constrained content."""

from functools import partial

from baton.api.input.structured_output.constraints import Constraint, literal
from baton.api.input.structured_output.lark import to_lark, up_to, without
from baton.api.input.structured_output.tool_arguments import arguments_grammar
from baton.api.input.structured_output.validation import build_grammar, check_size, dump_grammar
from baton.api.input.tools import Tool, Toolset
from baton.api.output.parsers.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, ChatFormat, ReasoningState
from baton.api.output.parsers.syntax import ToolCallSyntax, kimi_id

_TEXT = "TEXT: /(?s:.+)/"


def chat_grammar(
    format: ChatFormat, reasoning: ReasoningState, toolset: Toolset, constraint: Constraint | None
) -> str | None:
    tools = toolset.callable
    if not constraint and not toolset.needs_grammar:
        return None
    parts = []
    if constraint:
        grammar = constraint.grammar()  # validated alone first, so that an error names the constraint's field
        if not tools and reasoning in ("ended", "impossible"):
            return grammar
        parts.append(constraint.part() | {"name": "constrained"})
    if tools:
        check_size(dump_grammar([tool.parameters or {} for tool in tools], "tools"), "tools")
        parts += [arguments_grammar(tool, format) | {"name": f"tool{number}"} for number, tool in enumerate(tools)]
    if format.is_harmony:
        rules = _harmony_rules(format, reasoning, toolset, constraint)
    elif tools and format.calls:
        rules = _start_rules(format, reasoning) + _call_rules(format, format.calls, tools)
        rules += _content_rules(format, format.calls, toolset, constrained=constraint is not None)
    else:
        rules = [*_start_rules(format, reasoning), "answer: @constrained"]
    param = constraint.param if constraint and not tools else "tools"
    return build_grammar([{"lark_grammar": "\n".join([*rules, _TEXT])}, *parts], param, "this")


def _start_rules(format: ChatFormat, reasoning: ReasoningState) -> list[str]:
    syntax = format.reasoning
    if not syntax or reasoning in ("ended", "impossible"):
        return ["start: answer"]
    thought = f"thought {to_lark(format, syntax.after)}"
    before = f"{literal(syntax.before)}?" if syntax.before else ""
    return [
        f"start: {thought} answer" if reasoning == "begun" else f"start: (think {thought})? answer",
        up_to("think", format, syntax.start, before),
        up_to("thought", format, syntax.end, "TEXT?"),
    ]


def _call_rules(format: ChatFormat, syntax: ToolCallSyntax, tools: list[Tool]) -> list[str]:
    """The rule `call` matches one call."""
    text = partial(to_lark, format)
    if not syntax.head:
        heads = [text(f'{{"name": "{tool.name}", "{syntax.arguments_key}": ') for tool in tools]
    elif syntax.ids == "kimi":
        before, after = syntax.head
        heads = [f"{text(before + kimi_id(tool.name, ''))} /[0-9]{{1,6}}/ {text(after)}" for tool in tools]
    else:
        heads = [text(tool.name.join(syntax.head)) for tool in tools]
    functions = " | ".join(f"{head} @tool{number}" for number, head in enumerate(heads))
    return [f"call: ({functions}) {text(syntax.tail if syntax.head else '}')}"]


def _content_rules(format: ChatFormat, syntax: ToolCallSyntax, toolset: Toolset, constrained: bool) -> list[str]:
    """The rule `block` matches all that follows a start marker."""
    text, parallel = partial(to_lark, format), toolset.parallel and not syntax.single
    more_calls = f"({text(syntax.separator)} call)*" if parallel and syntax.separator is not None else ""
    rules = [f"block: {text(syntax.opening)} call {more_calls} {text(syntax.closing + syntax.end)}"]
    repeats = parallel and syntax.separator is None
    if not syntax.start:
        calls, free = "block", "calls | PROSE?"
    elif syntax.unmarked_first_char:
        calls, free = "opener? block", "calls | lead block | PROSE?"
    elif repeats:
        calls, free = f"opener block ({text(syntax.between)} opener block)*", "(lead block)* PROSE?"
    else:
        calls, free = "opener block", "lead block | PROSE?"
    if syntax.start:
        rules += [up_to("opener", format, syntax.start), up_to("lead", format, syntax.start, "PROSE?")]
    answer = "calls" if toolset.choice == "required" else "calls | @constrained" if constrained else free
    return [*rules, f"answer: {answer}", f"calls: {calls}", f"PROSE: {_prose(syntax)}"]


def _prose(syntax: ToolCallSyntax) -> str:
    """Content that the parser cannot take for a call without its start marker."""
    if syntax.unmarked_first_char:
        return rf"/[ \t\r\n]*[^ \t\r\n\{syntax.unmarked_first_char}](?s:.*)/"
    return f"TEXT & {without(syntax.head[0])}" if syntax.head and syntax.bare_head else "TEXT"


def _harmony_rules(
    format: ChatFormat, reasoning: ReasoningState, toolset: Toolset, constraint: Constraint | None
) -> list[str]:
    """A call is the last message of its turn. The end token that follows it is not part of the grammar."""
    text, content = partial(to_lark, format), "@constrained" if constraint else "TEXT?"
    content_type = text(f" {CONSTRAIN}json")
    rules = [up_to("body", format, END, "TEXT?"), f"message: body {text(f'{START}assistant')}"]
    calls = [
        f"({text(f'{CHANNEL}commentary to=functions.{tool.name}')}"
        f" | {text(f' to=functions.{tool.name}{CHANNEL}commentary')}) json @tool{number}"
        for number, tool in enumerate(toolset.callable)
    ]
    answers = []
    if calls:
        rules += [f"call: {' | '.join(calls)}", f'json: " " ({text(CONSTRAIN)})? "json" {text(MESSAGE)}']
        may_speak = toolset.choice == "auto" and not constraint
        answers.append(f"({text(f'{CHANNEL}commentary{MESSAGE}')} message)? call" if may_speak else "call")
    is_required = toolset.choice == "required"
    if reasoning == "impossible":  # The prompt ends inside a final message.
        answers = [f"{text(f'{END}{START}assistant')} call", *([] if is_required else [content])]
        return [f"start: {' | '.join(answers)}", *rules]
    if not is_required:
        json = f"({content_type})?" if constraint and constraint.kind == "json" else ""
        answers.append(f"{text(f'{CHANNEL}final')} {json} {text(MESSAGE)} {content}")
    return [f"start: ({text(f'{CHANNEL}analysis{MESSAGE}')} message)? ({' | '.join(answers)})", *rules]
