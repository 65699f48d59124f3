"""Equivalent ways to write a conversation, for templates that would drop or reject part of it.

The messages are already escaped, and their tool results ordered. A rewrite that does not apply changes nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Flag, auto
from functools import partial
from itertools import count, groupby, takewhile
from typing import Any

from baton.api.input.chat_template.control_tokens import escaped_tag
from baton.api.input.chat_template.messages import Message, ToolSchema, join_parts, named_roles
from baton.api.input.chat_template.tool_results import NAMED_RESULT, result_label, with_results
from baton.api.output.parsers.formats import END_THINK, THINK
from baton.api.output.parsers.syntax import ToolCallSyntax, as_object, as_text

Messages = Sequence[Message]

_PLAIN_CALLS = ToolCallSyntax("", between="\n")


class Rewrite(Flag):
    NONE = 0
    COMPLETE_TOOLS = auto()
    NAMES_AS_TEXT = auto()
    MERGE_LEADING_SYSTEM = auto()
    MERGE_ALL_SYSTEM = auto()
    SYSTEM_AS_USER = auto()
    SHORT_IDS = auto()
    NAME_RESULTS = auto()
    STRAY_RESULTS_AS_USER = auto()
    ONE_CALL_PER_MESSAGE = auto()
    TEXT_BEFORE_CALLS = auto()
    USER_BEFORE_CALLS = auto()
    WRAP_ARGUMENTS = auto()
    ARGUMENTS_AS_TEXT = auto()
    MEDIA_AFTER_RESULTS = auto()
    RESULTS_AS_USER = auto()
    CALLS_AS_TEXT = auto()
    MERGE_ADJACENT = auto()
    ASSISTANT_AFTER_RESULTS = auto()
    USER_FIRST = auto()
    FILL_EMPTY = auto()
    NULL_CONTENT = auto()


def rewrite_messages(messages: Messages, chosen: Rewrite, syntax: ToolCallSyntax | None) -> Messages:
    steps: list[tuple[Rewrite, Callable[[Messages], Iterable[Message]]]] = [
        (Rewrite.NAMES_AS_TEXT, _names_as_text),
        (Rewrite.MERGE_LEADING_SYSTEM, _merge_leading_system),
        (Rewrite.MERGE_ALL_SYSTEM, _merge_all_system),
        (Rewrite.SYSTEM_AS_USER, _system_as_user),
        (Rewrite.SHORT_IDS, _short_ids),
        (Rewrite.NAME_RESULTS, _name_results),
        (Rewrite.STRAY_RESULTS_AS_USER | Rewrite.RESULTS_AS_USER, _stray_results_as_user),
        (Rewrite.ONE_CALL_PER_MESSAGE, _one_call_per_message),
        (Rewrite.TEXT_BEFORE_CALLS, _text_before_calls),
        (Rewrite.USER_BEFORE_CALLS, _user_before_calls),
        (Rewrite.WRAP_ARGUMENTS, partial(_with_arguments, as_object)),
        (Rewrite.ARGUMENTS_AS_TEXT, partial(_with_arguments, as_text)),
        (Rewrite.RESULTS_AS_USER, _results_as_user),
        (Rewrite.MEDIA_AFTER_RESULTS, _media_after_results),
        (Rewrite.CALLS_AS_TEXT, partial(_calls_as_text, syntax)),
        (Rewrite.MERGE_ADJACENT, _merge_adjacent),
        (Rewrite.ASSISTANT_AFTER_RESULTS, _assistant_after_results),
        (Rewrite.USER_FIRST, _user_first),
        (Rewrite.FILL_EMPTY, _fill_empty),
        (Rewrite.NULL_CONTENT, _null_content),
    ]
    for rewrite, step in steps:
        if rewrite & chosen:
            messages = list(step(messages))
    return messages


def complete_tool(tool: ToolSchema) -> ToolSchema:
    """Add the optional fields that some templates print without checking for them."""
    function = tool["function"]
    parameters = function.get("parameters", {})
    parameters = {"type": "object"} | parameters | {"properties": parameters.get("properties", {})}
    parameters.setdefault("required", [])
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: each | {"description": each.get("description", "")} if isinstance(each, dict) else each
            for name, each in properties.items()
        }
    described = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
    return tool | {"function": described}


def _name_as_text(message: Message) -> Message:
    return message.with_prefix(f"{message.name}: ")._replace(name=None) if message.name else message


def _names_as_text(messages: Messages) -> Iterable[Message]:
    roles = named_roles(messages)
    return (_name_as_text(message) if message.role in roles else message for message in messages)


def _merged(messages: Messages) -> Message:
    if len({message.name for message in messages}) > 1:
        messages = [_name_as_text(message) for message in messages]
    first, *rest = messages
    later = (part for message in rest for part in message.parts)
    # A template drops all that comes before the end of reasoning, which would now include the first message.
    parts = [*first.parts, *(_without_reasoning_tags(part) if isinstance(part, str) else part for part in later)]
    reasoning = "\n\n".join(message.reasoning for message in messages if message.reasoning)
    calls = [call for message in messages for call in message.calls]
    return first._replace(parts=join_parts(parts), reasoning=reasoning or None, calls=calls)


def _without_reasoning_tags(text: str) -> str:
    return text.replace(THINK, escaped_tag(THINK)).replace(END_THINK, escaped_tag(END_THINK))


def _leading_system(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message.role == "system", messages))


def _merge_leading_system(messages: Messages) -> Messages:
    leading = _leading_system(messages)
    return [_merged(leading), *messages[len(leading) :]] if leading else messages


def _merge_all_system(messages: Messages) -> Messages:
    return _merge_leading_system(sorted(messages, key=lambda message: message.role != "system"))


def _system_as_user(messages: Messages) -> Iterator[Message]:
    """Merge each system message with the user messages next to it."""
    for is_prompt, group in groupby(messages, lambda message: message.role in ("system", "user")):
        run = list(group)
        if is_prompt and any(message.role == "system" for message in run):
            yield _merged(run)._replace(role="user")
        else:
            yield from run


def _short_ids(messages: Messages) -> Iterator[Message]:
    """Mistral's templates require ids of nine letters and digits."""
    ids = (f"call{number:05}" for number in count())
    for message, results in with_results(messages):
        calls = [call._replace(id=next(ids)) for call in message.calls]
        yield message._replace(calls=calls, call_id=next(ids) if message.role == "tool" else None)
        yield from (result._replace(call_id=call.id) for result, call in zip(results, calls, strict=False))


def _name_results(messages: Messages) -> Iterator[Message]:
    for message, results in with_results(messages):
        yield message
        yield from (result._replace(name=call.name) for result, call in zip(results, message.calls, strict=False))


def _stray_results_as_user(messages: Messages) -> Iterator[Message]:
    for message, results in with_results(messages):
        if message.role == "tool":
            is_labelled = isinstance(first := message.parts[0], str) and first.startswith(NAMED_RESULT)
            message = message if is_labelled else message.with_prefix(result_label(None))
            message = message._replace(role="user", name=None, call_id=None)
        yield from (message, *results)


def _results_as_user(messages: Messages) -> Iterator[Message]:
    for message, results in with_results(messages):
        yield message
        if results:
            pairs = zip(results, message.calls, strict=False)
            yield _merged([Message("user", each.parts).with_prefix(result_label(call.name)) for each, call in pairs])


def _one_call_per_message(messages: Messages) -> Iterator[Message]:
    for message, results in with_results(messages):
        yield from (message._replace(calls=message.calls[:1]), *results[:1])
        for number in range(1, len(message.calls)):
            yield from (Message("assistant", calls=[message.calls[number]]), *results[number : number + 1])


def _text_before_calls(messages: Messages) -> Iterator[Message]:
    for message in messages:
        if message.calls and any(message.parts):
            yield from (message._replace(calls=()), Message("assistant", calls=message.calls))
        else:
            yield message


def _between(messages: Messages, needs: Callable[[Message, Message], bool], filler: Message) -> Iterator[Message]:
    for number, message in enumerate(messages):
        if number and needs(messages[number - 1], message):
            yield filler
        yield message


def _user_before_calls(messages: Messages) -> Iterator[Message]:
    def needs(before: Message, after: Message) -> bool:
        return before.role == "assistant" and not before.calls and bool(after.calls)

    return _between(messages, needs, Message("user"))


def _assistant_after_results(messages: Messages) -> Iterator[Message]:
    return _between(messages, lambda before, after: (before.role, after.role) == ("tool", "user"), Message("assistant"))


def _with_arguments(convert: Callable[[Any], Any], messages: Messages) -> Iterator[Message]:
    for message in messages:
        yield message._replace(calls=[call._replace(arguments=convert(call.arguments)) for call in message.calls])


def _media_after_results(messages: Messages) -> Iterator[Message]:
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        moved = []
        for message in group:
            if are_results and message.attachments:
                moved += message.attachments
                notes = (part if isinstance(part, str) else f"[The {part.kind} follows.]" for part in message.parts)
                message = message._replace(parts=join_parts(notes))
            yield message
        if moved:
            yield Message("user", moved)


def _calls_as_text(syntax: ToolCallSyntax | None, messages: Messages) -> Iterator[Message]:
    """Write tool calls as text, in the model's own format if that is known."""
    write = (syntax or _PLAIN_CALLS).write
    for message in messages:
        text = write([(call.name, call.arguments) for call in message.calls]) if message.calls else ""
        yield message._replace(parts=join_parts([*message.parts, text], "\n"), calls=())


def _merge_adjacent(messages: Messages) -> Iterator[Message]:
    for role, group in groupby(messages, lambda message: None if message.calls else message.role):
        run = list(group)
        yield from [_merged(run)] if role in ("user", "assistant") else run


def _user_first(messages: Messages) -> Messages:
    start = len(_leading_system(messages))
    has_user = start < len(messages) and messages[start].role == "user"
    return messages if has_user else [*messages[:start], Message("user"), *messages[start:]]


def _fill_empty(messages: Messages) -> Iterator[Message]:
    for number, message in enumerate(messages, 1):
        is_prefill = number == len(messages) and message.role == "assistant"
        yield message if any(message.parts) or message.calls or is_prefill else message._replace(parts=[" "])


def _null_content(messages: Messages) -> Iterable[Message]:
    return (message._replace(parts=()) if message.calls and not any(message.parts) else message for message in messages)
