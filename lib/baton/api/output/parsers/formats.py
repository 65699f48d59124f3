"""How each family of models marks its reasoning and its calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenizers import Tokenizer

from baton.config.settings import ParserChoice

THINK, END_THINK = "<think>", "</think>"
AFTER_THINKING = "\n\n"
BLANKS = " \t\r\n"

Reasoning = Literal["possible", "begun", "impossible"]  # at the start of an answer


@dataclass(frozen=True)
class ToolCallSyntax:
    """A call is `{"name": ..., arguments_key: {...}}`, after the opener."""

    opener: str
    closer: str
    arguments_key: str
    bare: bool = False  # the opener is optional at the start of an answer, and the closer only parts calls


HERMES = ToolCallSyntax("<tool_call>", "</tool_call>", "arguments")
LLAMA3 = ToolCallSyntax("<|python_tag|>", ";", "parameters", bare=True)
_MARKERS = {THINK, END_THINK, HERMES.opener, HERMES.closer, LLAMA3.opener}
_NAMED = {"none": (None, False), "hermes": (HERMES, False), "llama3": (LLAMA3, False), "qwen3": (HERMES, True)}
_NOT_JSON = ("<function=", "<arg_key>")  # other formats that open with <tool_call>


@dataclass(frozen=True)
class ChatFormat:
    """Where the vocabulary has a token for a marker, only that token is the marker. Else its text is."""

    calls: ToolCallSyntax | None
    reasons: bool
    tokens: Mapping[str, int]

    @classmethod
    def of(cls, parser: ParserChoice, templates: str, tokenizer: Tokenizer) -> "ChatFormat":
        calls, reasons = (_calls_in(templates), "think>" in templates) if parser == "auto" else _NAMED[parser]
        added = tokenizer.get_added_tokens_decoder()
        return cls(calls, reasons, {each.content: token for token, each in added.items() if each.content in _MARKERS})

    def reasoning_after(self, prompt: str, unfinished: str | None) -> Reasoning:
        """`unfinished` is the message that the answer continues, if any."""
        if not self.reasons:
            return "impossible"
        if unfinished is not None:
            return "begun" if unfinished.rfind(THINK) > unfinished.rfind(END_THINK) else "impossible"
        tail = prompt.rstrip()
        return "begun" if tail.endswith(THINK) else "impossible" if tail.endswith(END_THINK) else "possible"


def _calls_in(templates: str) -> ToolCallSyntax | None:
    if HERMES.opener in templates:
        return None if any(sign in templates for sign in _NOT_JSON) else HERMES
    return LLAMA3 if LLAMA3.opener in templates or ("ipython" in templates and '"parameters"' in templates) else None
