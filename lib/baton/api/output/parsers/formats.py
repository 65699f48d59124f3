"""The reasoning and tool-call formats of each model family, and their detection from the chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

from baton.config.settings import ParserChoice

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"
WHITESPACE = " \t\r\n"

ReasoningState = Literal["possible", "begun", "impossible"]  # whether reasoning is open when the output starts


@dataclass(frozen=True)
class ToolCallSyntax:
    """A tool call is `start`, then `{"name": ..., arguments_key: {...}}`, then `end`."""

    start: str
    end: str
    arguments_key: str
    bare: bool = False  # `start` is optional at the start of the output, and `end` only separates calls


HERMES = ToolCallSyntax("<tool_call>", "</tool_call>", "arguments")
LLAMA3 = ToolCallSyntax("<|python_tag|>", ";", "parameters", bare=True)
_MARKERS = {THINK, END_THINK, HERMES.start, HERMES.end, LLAMA3.start}
_FORMATS = {"none": (None, False), "hermes": (HERMES, False), "llama3": (LLAMA3, False), "qwen3": (HERMES, True)}
_NOT_JSON = ("<function=", "<arg_key>")  # these belong to other formats that also start with <tool_call>


@dataclass(frozen=True)
class ChatFormat:
    """A model's markers. If the vocabulary has a token for a marker, only that token counts, and not its text."""

    calls: ToolCallSyntax | None
    has_reasoning: bool
    tokens: Mapping[str, int]  # the markers that are tokens

    @classmethod
    def of(cls, parser: ParserChoice, templates: str, tokenizer: Tokenizer) -> "ChatFormat":
        calls, has_reasoning = _FORMATS.get(parser) or (_detect_tool_syntax(templates), "think>" in templates)
        added = tokenizer.get_added_tokens_decoder()
        tokens = {each.content: token for token, each in added.items() if each.content in _MARKERS}
        return cls(calls, has_reasoning, tokens)

    def reasoning_state(self, prompt: str, prefill: str | None) -> ReasoningState:
        """`prefill` is the assistant message that the output continues, if any."""
        if not self.has_reasoning:
            return "impossible"
        if prefill is not None:
            return "begun" if prefill.rfind(THINK) > prefill.rfind(END_THINK) else "impossible"
        tail = prompt.rstrip()
        return "begun" if tail.endswith(THINK) else "impossible" if tail.endswith(END_THINK) else "possible"


def _detect_tool_syntax(templates: str) -> ToolCallSyntax | None:
    if HERMES.start in templates:
        return None if any(marker in templates for marker in _NOT_JSON) else HERMES
    return LLAMA3 if LLAMA3.start in templates or ("ipython" in templates and '"parameters"' in templates) else None
