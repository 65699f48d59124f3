"""Chat templates, rendered in Jinja's sandbox with the settings and helpers that transformers gives them."""

import json
import logging
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.api.errors import invalid
from baton.api.input.chat_template.messages import ToolSchema
from baton.api.input.model_files import Files, read_json, read_text
from baton.protocol.model_card import ModelCard
from baton.utils.errors import BatonError

log = logging.getLogger(__name__)

TemplateMessage = dict[str, Any]
PromptEnding = Literal["new_turn", "closed", "open"]  # add a generation prompt, add none, or continue the last message

RESERVED_VARIABLES = frozenset(
    {"messages", "tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message"}
)
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # where templates look for a message's reasoning


class RenderOptions(NamedTuple):
    ending: PromptEnding = "new_turn"
    variables: Mapping[str, Any] = {}
    param: str = "messages"  # the request field that the messages came from


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys.
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _find_source(files: Files, kind: str) -> tuple[str, Any]:
    """Return the file that holds the template of that name, and the template's text or None."""
    for name in (f"additional_chat_templates/{kind}.jinja", "chat_template.jinja"):
        if name in files:
            return name, read_text(files, name)
    has_processor = "preprocessor_config.json" in files or "processor_config.json" in files  # whose template wins
    for name in ("tokenizer_config.json", "chat_template.json")[:: -1 if has_processor else 1]:
        source = read_json(files, name).get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        if isinstance(source, dict):
            source = source.get(kind)
        if source:
            return name, source
    return "", None


def _compile(origin: str, source: Any, special_tokens: dict[str, str]) -> tuple[jinja2.Template, set[str]]:
    """Return the compiled template, and the variables that it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        special_tokens, raise_exception=_raise_exception, strftime_now=lambda pattern: datetime.now().strftime(pattern)
    )
    try:
        template, variables = environment.from_string(source), meta.find_undeclared_variables(environment.parse(source))
    except (jinja2.TemplateSyntaxError, SyntaxError, TypeError) as error:
        raise BatonError(f"The chat template in {origin} is broken: {error}") from None
    template.globals = dict(template.globals)  # Each render copies them, which is slow for Jinja's ChainMap.
    return template, variables


def check_template(origin: str, source: str) -> None:
    """Reject a template that is broken or ignores the messages. One that raises on these samples may accept others."""
    template, variables = _compile(origin, source, {"bos_token": "", "eos_token": ""})
    text, prompts = secrets.token_hex(8), []
    for content in (text, [{"type": "text", "text": text}]):
        try:
            messages = [{"role": "user", "content": content}]
            prompts.append(template.render(messages=messages, tools=None, add_generation_prompt=True))
        except Exception:  # as in ChatTemplate._render
            prompts.append(text if "messages" in variables and not prompts else "")
    if not any(text in prompt for prompt in prompts):
        raise BatonError(f"The chat template in {origin} ignores the messages: its prompt lacks the user's text")


def _ending_with(content: str | list[TemplateMessage] | None, text: str) -> str | list[TemplateMessage]:
    if not isinstance(content, list):
        return (content or "") + text
    *first, last = content if content[-1]["type"] == "text" else [*content, {"type": "text", "text": ""}]
    return [*first, last | {"text": last["text"] + text}]


class ChatTemplate:
    """A base model has no template. It still loads, so that it can serve completions, but `render` raises."""

    def __init__(self, card: ModelCard, special_tokens: dict[str, str]) -> None:
        given = ("the chatTemplate setting", card.chat_template) if card.chat_template else None
        origin, source = given or _find_source(card.files, "default")
        self.source: str | None = source
        self._template: jinja2.Template | None = None
        self.variables: set[str] = set()  # the variables that the template reads
        if source is not None:
            self._template, self.variables = _compile(origin, source, special_tokens)
        self._tool_template, with_tools = self._template, self.variables
        origin, for_tools = given or _find_source(card.files, "tool_use")
        if for_tools not in (None, source):
            try:
                self._tool_template, with_tools = _compile(origin, for_tools, special_tokens)
            except BatonError as error:
                log.warning("Requests with tools will use the default chat template. %s", error)
        self.reads_tools = "tools" in with_tools
        self.all_sources = f"{source}{for_tools}"
        keys = (key for key in _REASONING_KEYS if re.search(rf"""\.{key}\b|['"]{key}['"]""", self.all_sources))
        self.reasoning_key = next(keys, _REASONING_KEYS[0])

    def render(self, messages: list[TemplateMessage], tools: list[ToolSchema] | None, options: RenderOptions) -> str:
        ending, variables, param = options
        variables = {**variables, "tools": tools, "documents": None, "add_generation_prompt": ending == "new_turn"}
        if ending != "open":
            return self._render(messages, variables, param)
        # Append a mark to the last message. Whatever the template writes after the mark closes the message.
        mark = secrets.token_hex(16)
        marked = messages[-1] | {"content": _ending_with(messages[-1]["content"], f"{mark} ")}
        text, found, rest = self._render([*messages[:-1], marked], variables, param).rpartition(mark)
        if not found:
            raise invalid("continue_final_message", "the model's chat template leaves that message out")
        return text if rest.startswith(" ") else text.rstrip()  # as the template would have trimmed it

    def _render(self, messages: list[TemplateMessage], variables: Mapping[str, Any], param: str) -> str:
        template = self._tool_template if variables["tools"] else self._template
        if template is None:
            reason = "this model has no default chat template in chat_template.jinja or tokenizer_config.json"
            raise invalid(param, f"{reason}. Use /v1/completions, or set the model's chatTemplate")
        try:
            return template.render(variables, messages=messages)
        except Exception as error:  # a template is a program, and may fail in any way on messages it did not expect
            raise invalid(param, f"the model's chat template rejected them: {error}") from None
