"""Pairs tool results with their calls. Most templates print no ids, so a model pairs them by position."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

from baton.api.input.chat_template.messages import Message, Part, ToolCall, join_parts
from baton.api.input.multimodal.attachments import MAX_ATTACHMENTS, omitted_note

NO_RESULT = "[This call has no result.]"
NAMED_RESULT = "Result of the tool "


def result_label(name: str | None) -> str:
    return f"{NAMED_RESULT}{name}:\n" if name else "Result of a tool:\n"


def order_results(messages: Sequence[Message]) -> list[Message]:
    """Put each call's result right after the message that made the call, in the order of the calls.

    A stray result, which matches no call of the last assistant turn, stays in place and is labelled with its tool.
    """
    ordered: list[Message] = []
    names: dict[str | None, str] = {}  # of earlier calls, by id
    for turn in _turns(messages):
        calls = [call for message in turn for call in message.calls]
        results, others = _match(turn, calls, names)
        names |= {call.id: call.name for call in calls if call.id}
        has_strays, first = any(message.role == "tool" for message in others), 0
        for message in others:
            if message.role == "tool" and (name := names.get(message.call_id, message.name)):
                message = message.with_prefix(result_label(name))
            ordered.append(message)
            own = [results.get(number) for number in range(first, first + len(message.calls))]
            first += len(own)
            while own and not own[-1] and not has_strays:  # no later result could be mistaken for this one
                own.pop()
            gaps = (Message("tool", [NO_RESULT], call_id=call.id) for call in message.calls)
            ordered += (result or gap for result, gap in zip(own, gaps, strict=False))
    return ordered


def has_stray_results(messages: Sequence[Message]) -> bool:
    """Whether some result's id matches no call."""
    ids = {call.id for message in messages for call in message.calls} - {None}
    return any(message.role == "tool" and message.call_id not in ids for message in messages)


def with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, Sequence[Message]]]:
    """Yield each message that is not a result, with the results of its calls. Requires `order_results` first."""
    at = 0
    while at < len(messages):
        message, start = messages[at], at + 1
        at = start
        while at < min(len(messages), start + len(message.calls)) and messages[at].role == "tool":
            at += 1
        yield message, messages[start:at]


def drop_excess_media(messages: Sequence[Message], takes_media: bool) -> list[Message]:
    """Replace tool results' media that the model cannot take with a note, oldest first. An agent cannot remove it."""
    excess = sum(len(message.attachments) for message in messages) - (MAX_ATTACHMENTS if takes_media else 0)
    kept = []
    for message in messages:
        if message.role == "tool" and excess > 0:
            parts: list[Part] = []
            for part in message.parts:
                if not isinstance(part, str) and excess > 0:
                    part, excess = omitted_note(part.kind), excess - 1
                parts.append(part)
            message = message._replace(parts=join_parts(parts))
        kept.append(message)
    return kept


def _turns(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yield each run of assistant messages, with all that follows it before the next assistant message."""
    turn: list[Message] = []
    for message in messages:
        if message.role == "assistant" and turn and turn[-1].role != "assistant":
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _match(
    turn: list[Message], calls: list[ToolCall], earlier: dict[str | None, str]
) -> tuple[dict[int, Message], list[Message]]:
    """Return the results by the number of their call, and the other messages."""
    by_id: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for number, call in enumerate(calls):
        if call.id:
            by_id[call.id].append(number)
    # A result with no known id goes to the first call that no id claims, matching its name if it has one.
    claimed = {message.call_id for message in turn if message.role == "tool"} - {None}
    unclaimed: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for number, call in enumerate(calls):
        if call.id not in claimed:
            unclaimed[call.name].append(number)
            unclaimed[None].append(number)

    found: dict[int, list[Message]] = {}
    others = []
    for message in turn:
        if message.role != "tool":
            others.append(message)
        elif numbers := by_id.get(message.call_id):
            found.setdefault(numbers.popleft() if len(numbers) > 1 else numbers[0], []).append(message)
        else:
            numbers = deque() if message.call_id in earlier else unclaimed[message.name]
            while numbers and numbers[0] in found:
                numbers.popleft()
            (found.setdefault(numbers[0], []) if numbers else others).append(message)
    results = {
        number: same[0]._replace(
            parts=join_parts(part for each in same for part in each.parts), call_id=calls[number].id or same[0].call_id
        )
        for number, same in found.items()
    }
    return results, others
