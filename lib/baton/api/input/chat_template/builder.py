"""Renders a conversation so that nothing in it is lost, whatever the chat template does.

1. The client's strings are escaped, so that none can become a control token (control_tokens.py).
2. Tool results are paired with their calls (tool_results.py).
3. The conversation is rendered as it is, and the prompt is checked (checks.py). If that passes, the prompt is the one
   that transformers gives.
4. Otherwise it is rewritten (rewrites.py) as probing found the template to need (probes.py), then as plain turns.
5. If no form passes, the request is rejected, with a message that says what the template would have lost.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

from baton.api.errors import invalid
from baton.api.input.chat_template.call_ids import with_kimi_ids
from baton.api.input.chat_template.checks import WORD, PlaceholderConversation, missing_text, shape_of
from baton.api.input.chat_template.control_tokens import ControlTokens, escaped_tag, unescape
from baton.api.input.chat_template.messages import Message, ToolCall, ToolSchema, attachments_of
from baton.api.input.chat_template.probes import PLAIN_TURNS, prints_call_ids, required_rewrites
from baton.api.input.chat_template.rewrites import Rewrite, complete_tool, rewrite_messages
from baton.api.input.chat_template.template import ChatTemplate, RenderOptions
from baton.api.input.chat_template.tool_prompts import tools_as_field, with_system_message, with_tools_as_text
from baton.api.input.chat_template.tool_results import has_stray_results, order_results
from baton.api.input.multimodal.attachments import Attachment, MediaKind
from baton.api.output.parsers.formats import END_THINK, THINK, ChatFormat
from baton.utils.errors import RequestError

_MAX_SHAPES = 4096  # entries in the cache of conversation shapes that passed the structure check
_DEFAULT_OPTIONS = RenderOptions()
_role_of = attrgetter("role")
_REASONED = [Message("user", ["Ask"]), Message("assistant", ["Say"], reasoning="Ponder")]


class MediaParts(NamedTuple):
    """How a vision model's prompt marks an attachment's place."""

    placeholder: str
    parts: Mapping[MediaKind, dict[str, str]]


_NO_MEDIA = MediaParts("", {})


class Prompt(NamedTuple):
    text: str  # escaped, so tokenize it with ControlTokens.encode
    attachments: list[Attachment]  # in the order of their placeholders


class PromptBuilder:
    def __init__(
        self, template: ChatTemplate, control: ControlTokens, format: ChatFormat, media: MediaParts | None
    ) -> None:
        self._template, self._control, self._syntax, self._media = template, control, format.calls, media
        self._think = (format.reasoning.start, format.reasoning.end) if format.reasoning else (THINK, END_THINK)
        self._tools_in_system = format.calls.tools_in_system if format.calls and not template.reads_tools else None
        self._takes_tools = template.reads_tools or bool(self._tools_in_system)
        self._has_kimi_ids = bool(format.calls and format.calls.ids == "kimi")
        self._reasoning_as_part = False
        self._template_words = frozenset(WORD.findall(template.all_sources))
        self._checked_shapes: set[bytes] = set()

        # A vision model's template may take only lists of parts, and most others take only strings.
        for self._takes_parts in (bool(media), not media, bool(media)):
            if "Ask" in (sample := self._try_render([Message("user", ["Ask"])])) and "'Ask'" not in sample:
                break
        self._opens_reasoning = sample.rstrip().endswith(self._think[0])
        if "Ponder" not in self._try_render(_REASONED, options=RenderOptions("closed")):
            self._reasoning_as_part = True  # as Mistral's templates take it
            shown = self._try_render(_REASONED, options=RenderOptions("closed"))
            self._reasoning_as_part = "Ponder".join(self._think) in shown
        self._prints_ids = prints_call_ids(self._try_render)
        self._required = {
            with_tools: required_rewrites(self._renders, with_tools, bool(media))
            for with_tools in {False, self._takes_tools}
        }

    def build(self, messages: Sequence[Message], tools: list[ToolSchema], options: RenderOptions) -> Prompt:
        if tools and not self._takes_tools:
            raise _tools_unsupported()
        escape = self._control.escape_json
        continued = len(messages) if options.ending == "open" else 0
        messages = [self._escaped(message, number == continued) for number, message in enumerate(messages, 1)]
        tools = tools and escape(tools)
        if options.variables:
            options = options._replace(variables=escape(options.variables))
        for candidate, rewrite in self._candidates(messages, bool(tools)):
            try:
                return self._render_checked(candidate, tools, rewrite, options)
            except RequestError as error:
                last_error = error
        raise RequestError(last_error.code, unescape(last_error.message), last_error.param)

    def _candidates(self, messages: Sequence[Message], with_tools: bool) -> Iterator[tuple[Sequence[Message], Rewrite]]:
        """Yield the forms to try, from the client's own to the plainest."""
        if "tool" in map(_role_of, messages):
            if self._prints_ids and not self._has_kimi_ids and not has_stray_results(messages):
                yield messages, Rewrite.NONE
            messages = order_results(messages)
        yield messages, Rewrite.NONE
        required = self._required[with_tools]
        plain = PLAIN_TURNS | required & Rewrite.SYSTEM_AS_USER
        for rewrite in dict.fromkeys([required, plain, plain | Rewrite.SYSTEM_AS_USER]):
            yield messages, rewrite

    def _escaped(self, message: Message, is_continued: bool) -> Message:
        escape = self._control.escape
        parts = [escape(part) if isinstance(part, str) else part for part in message.parts]
        if message.role == "assistant":
            parts = [self._unescape_markers(part, is_continued) if isinstance(part, str) else part for part in parts]
        return Message(
            message.role,
            parts,
            message.name and escape(message.name),
            message.reasoning and escape(message.reasoning),
            message.calls and [ToolCall(*map(self._control.escape_json, call)) for call in message.calls],
            message.call_id and escape(message.call_id),
        )

    def _unescape_markers(self, text: str, is_continued: bool) -> str:
        """An assistant's text may hold reasoning and tool-call markers. They open no turn, so they stay markers."""
        for marker in self._syntax.all_markers if self._syntax else ():
            text = text.replace(escaped_tag(marker), marker)
        start, end = self._think
        begins = text.lstrip().startswith(escaped_tag(start))
        if begins or is_continued:
            text = text.replace(escaped_tag(start), start, 1)
        # Templates drop the text before `</think>`, so it is unescaped only if reasoning was opened.
        if begins or is_continued or self._opens_reasoning:
            text = text.replace(escaped_tag(end), end, 1)
        return text

    def _render_checked(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema], rewrite: Rewrite, options: RenderOptions
    ) -> Prompt:
        if rewrite is not Rewrite.NONE:
            last, messages = messages[-1], rewrite_messages(messages, rewrite, self._syntax)
            if options.ending == "open" and messages[-1].role != last.role:
                raise invalid("continue_final_message", "the model's chat template leaves that message out")
            tools = list(map(complete_tool, tools)) if Rewrite.COMPLETE_TOOLS in rewrite else tools
        shape = hashlib.blake2s(repr((shape_of(messages), bool(tools), *options)).encode()).digest()
        if shape not in self._checked_shapes:
            self._check_structure(PlaceholderConversation(messages, bool(tools)), options)
            if len(self._checked_shapes) >= _MAX_SHAPES:
                self._checked_shapes.clear()
            self._checked_shapes.add(shape)
        text = self._render(messages, tools, options)
        _reject_if(missing_text(messages, tools, text, self._template_words), options)
        return Prompt(text, attachments_of(messages) if self._media else [])

    def _check_structure(self, skeleton: PlaceholderConversation, options: RenderOptions) -> None:
        text = self._render(skeleton.messages, skeleton.tools, options)
        if not skeleton.shows_tools(text):
            raise _tools_unsupported()
        _reject_if(skeleton.find_problem(text, self._media.placeholder if self._media else ""), options)
        closed = options._replace(ending="closed")
        role_probes = [self._try_render(each, skeleton.tools, closed) for each in skeleton.role_probes()]
        if any(role_probes) and role_probes[0] == role_probes[1]:
            _reject_if("shows the first message as the user's", options)

    def _renders(self, messages: Sequence[Message], tools: Sequence[ToolSchema], rewrite: Rewrite) -> bool:
        try:
            self._render_checked(messages, tools, rewrite, _DEFAULT_OPTIONS)
        except RequestError:
            return False
        return True

    def _try_render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), options: RenderOptions = _DEFAULT_OPTIONS
    ) -> str:
        """Return the prompt, or an empty string if the template raises."""
        with suppress(RequestError):
            return self._render(messages, tools, options)
        return ""

    def _render(self, messages: Sequence[Message], tools: Sequence[ToolSchema], options: RenderOptions) -> str:
        if self._has_kimi_ids:
            messages = list(with_kimi_ids(messages))
        place = self._tools_in_system if tools else None
        if place == "text" and self._syntax:
            messages = with_tools_as_text(messages, tools, self._syntax)
        plain = [self._for_template(message) for message in (with_system_message(messages) if place else messages)]
        if place == "field":
            plain[0]["tools"] = tools_as_field(tools)
        return self._template.render(plain, None if place else list(tools) or None, options)

    def _for_template(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": self._content(message) if message.parts else None}
        if message.name:
            fields["name"] = message.name
        if message.reasoning:
            fields[self._template.reasoning_key] = message.reasoning
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        if message.calls:
            fields["tool_calls"] = [
                ({"id": call.id} if call.id else {})
                | {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in message.calls
            ]
        return fields

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        placeholder, kinds = self._media or _NO_MEDIA
        thinking = (
            [{"type": "thinking", "thinking": message.reasoning}]
            if self._reasoning_as_part and message.reasoning
            else []
        )
        if self._takes_parts or thinking:
            parts = ({"type": "text", "text": it} if isinstance(it, str) else kinds[it.kind] for it in message.parts)
            return [*thinking, *parts]
        return "".join([part if isinstance(part, str) else placeholder for part in message.parts])


def _reject_if(problem: str | None, options: RenderOptions) -> None:
    if problem:
        raise invalid(options.param, f"the model's chat template {problem}. Set a chatTemplate that shows it as it is")


def _tools_unsupported() -> RequestError:
    return invalid("tools", "the model's chat template has no place for tools. Set a chatTemplate that supports them")
