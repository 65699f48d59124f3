"""Finds what a chat template has dropped from a prompt. Each check returns a message for the client, or None.

A short text such as "ok" may appear in a prompt by chance. So the structure is checked on a skeleton: the same
conversation with a unique number in place of each text. The real prompt is then searched for the real texts, which
catches a template that drops a text because of its content.
"""

import json
import re
from collections.abc import Container, Hashable, Iterable, Sequence
from itertools import count, pairwise

from baton.api.input.chat_template.messages import Message, ToolCall, ToolSchema, named_roles
from baton.api.output.parsers.formats import END_THINK

WORD = re.compile(r"[^\W_]+")
_NUMBER = re.compile(r"7301\d{7}1037")  # digits, which no template filter changes
_NEAR = 1 << 16  # if two texts are further apart than this, the second is searched for word by word


def shape_of(messages: Sequence[Message]) -> Hashable:
    """A key that is equal for conversations that have the same skeleton."""
    ids: dict[str | None, int] = {None: 0}
    shape: list[Hashable] = [len(named_roles(messages))]
    for role, parts, name, reasoning, calls, call_id in messages:
        shape.append((role, bool(name), bool(reasoning), ids.setdefault(call_id, len(ids))))
        for part in parts:
            shape.append(bool(part) if isinstance(part, str) else part.kind)
        for call in calls:
            shape.append((ids.setdefault(call.id, len(ids)), isinstance(call.arguments, dict)))
    return tuple(shape)


class PlaceholderConversation:
    def __init__(self, messages: Sequence[Message], has_tools: bool) -> None:
        self._numbers = (f"7301{number:07}1037" for number in count())
        self._ids: dict[str, str] = {}
        self._named_roles = named_roles(messages)
        self.messages = [self._message(message) for message in messages]
        self._tool = {"name": next(self._numbers), "description": next(self._numbers)} if has_tools else {}
        parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
        self.tools = [{"type": "function", "function": self._tool | {"parameters": parameters}}] if has_tools else []

    def shows_tools(self, prompt: str) -> bool:
        return all(number in prompt for number in self._tool.values())

    def find_problem(self, prompt: str, placeholder: str) -> str | None:
        """A template may move system messages, as long as they stay in their own order."""
        offsets = {found[0]: found.start() for found in reversed(list(_NUMBER.finditer(prompt)))}
        ends = {True: -1, False: -1}  # of the system messages so far, and of the others
        for message in self.messages:
            texts, names = list(filter(None, message.texts)), [call.name for call in message.calls]
            arguments = [number for call in message.calls for number in _NUMBER.findall(json.dumps(call.arguments))]
            name = [message.name] if message.name and message.role in self._named_roles else []
            for what, numbers in (("text", texts), ("tool calls", names + arguments), ("name", name)):
                if not all(number in offsets for number in numbers):
                    return f"leaves out the {what} of a message with the role {message.role}"
            may_move = message.role == "system" and not message.attachments
            orders = [[ends[may_move], *(offsets[number] for number in numbers)] for numbers in (texts, names)]
            if any(first > second for order in orders for first, second in pairwise(order)):
                return f"moves a message with the role {message.role}"
            ends[may_move] = max(order[-1] for order in orders)
        attachments = sum(len(message.attachments) for message in self.messages)
        if attachments and prompt.count(placeholder) != attachments:
            return f"does not write {placeholder} once for each image or video"
        return None

    def role_probes(self) -> list[list[Message]]:
        """The first message with its own role, and as the user's. If both render alike, the template drops the role."""
        at = int(self.messages[0].role == "system")
        if at == len(self.messages) or (role := self.messages[at].role) in ("user", "tool"):
            return []
        return [[*self.messages[:at], Message(each, ["Hi"])] for each in (role, "user")]

    def _message(self, message: Message) -> Message:
        return Message(
            message.role,
            [part and next(self._numbers) if isinstance(part, str) else part for part in message.parts],
            message.name and next(self._numbers),
            message.reasoning and next(self._numbers),
            [self._call(call) for call in message.calls],
            self._id(message.call_id),
        )

    def _call(self, call: ToolCall) -> ToolCall:
        arguments = {"a": next(self._numbers)}
        is_object = isinstance(call.arguments, dict)
        return ToolCall(self._id(call.id), next(self._numbers), arguments if is_object else json.dumps(arguments))

    def _id(self, real: str | None) -> str | None:
        return real and self._ids.setdefault(real, f"call{len(self._ids):05}")


def missing_text(
    messages: Sequence[Message], tools: Sequence[ToolSchema], prompt: str, template_words: Container[str]
) -> str | None:
    """A template may quote a text, trim it, and remove words of its own from it, as SmolLM3's does with `/think`."""
    runs: dict[str, list[str]] = {"a system message": [], "a message": []}
    for message in messages:
        texts = message.texts
        if message.role == "assistant":  # the template decides whether earlier reasoning is shown
            texts = [text.split(END_THINK, 1)[-1] for text in texts]
        runs["a system message" if message.role == "system" else "a message"] += texts
    for field in ("name", "description") if tools else ():
        runs[f"a tool's {field}"] = [tool["function"].get(field, "") for tool in tools]
    for what, texts in runs.items():
        # The quick search can skip too far, to a later copy of a text that the template has quoted.
        if not (_contains_all(texts, prompt, template_words, _NEAR) or _contains_all(texts, prompt, template_words, 0)):
            return f"leaves out some of {what}"
    return None


def _contains_all(texts: Iterable[str], prompt: str, template_words: Container[str], near: int) -> bool:
    at = 0
    for text in map(str.strip, texts):
        if (found := prompt.find(text, at, at + len(text) + near)) >= 0:
            at = found + len(text)
            continue
        for match in WORD.finditer(text):
            if (word := match[0]) not in template_words and (word.isascii() or "ascii" not in template_words):
                if (at := prompt.find(word, at)) < 0:
                    return False
                at += len(word)
    return True
