"""Kimi's call ids. The model writes `functions.NAME:NUMBER` in place of a name, and copies the form of earlier ids."""

import re
from collections.abc import Iterator, Sequence
from itertools import count

from baton.api.input.chat_template.messages import Message
from baton.api.input.chat_template.tool_results import with_results
from baton.api.output.parsers.syntax import kimi_id

_ID = re.compile(r"functions\.(.*):([0-9]{1,6})")


def next_call_number(messages: Sequence[Message]) -> int:
    """A client may have dropped early turns, so this is above every number in use, and not only a count."""
    ids = [call.id or "" for message in messages for call in message.calls]
    return max([len(ids), *(int(found[2]) + 1 for found in map(_ID.fullmatch, ids) if found)])


def with_kimi_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Number the calls in order, unless every id has the model's form already. Requires `order_results` first."""
    calls = [call for message in messages for call in message.calls]
    keeps = all((found := _ID.fullmatch(call.id or "")) and found[1] == call.name for call in calls)
    numbers = count()
    for message, results in with_results(messages):
        own = [call if keeps else call._replace(id=kimi_id(call.name, next(numbers))) for call in message.calls]
        yield message._replace(calls=own)
        yield from (result._replace(call_id=call.id) for result, call in zip(results, own, strict=False))
