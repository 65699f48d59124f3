"""The reasoning and tool-call formats of each model family, and their detection from the chat template."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenizers import Tokenizer

from baton.api.output.parsers.syntax import ReasoningSyntax, ToolCallSyntax, XmlSyntax
from baton.config.settings import ParserChoice

# Where reasoning stands when the output starts. If it has "ended", the prompt's last text is its end marker.
ReasoningState = Literal["possible", "begun", "ended", "impossible"]

THINK, END_THINK = "<think>", "</think>"
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"  # Harmony's
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)


def _json_list(start: str, end: str = "") -> ToolCallSyntax:
    return ToolCallSyntax(start, end, opening="[", closing="]", separator=", ")


def _deepseek(name: str) -> str:
    return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")


HERMES = ToolCallSyntax("<tool_call>", "</tool_call>", opening="\n", closing="\n", between="\n")
# Llama's templates reject a history with two calls in one turn.
LLAMA3 = ToolCallSyntax(
    "<|python_tag|>", separator="; ", arguments_key="parameters", unmarked_first_char="{", single=True
)
SMOLLM2 = _json_list("<tool_call>", "</tool_call>")
NEMOTRON = _json_list("<TOOLCALL>", "</TOOLCALL>")
GRANITE = replace(_json_list("<|tool_call|>"), unmarked_first_char="[")
PHI4_MINI = replace(_json_list("<|tool_call|>", "<|/tool_call|>"), unmarked_first_char="[", tools_in_system="field")
PHI4_FUNCTOOLS = _json_list("functools")  # what the template in vLLM's examples asks for
XLAM = replace(_json_list(""), unmarked_first_char="[")
MISTRAL_LIST = replace(_json_list("[TOOL_CALLS]"), ids="mistral")
MISTRAL = ToolCallSyntax("[TOOL_CALLS]", head=("", "[ARGS]"), markers=("[ARGS]",), id_marker="[CALL_ID]", ids="mistral")
_BEGIN, _SEP, _END = map(_deepseek, ("call begin", "sep", "call end"))
DEEPSEEK_V31 = ToolCallSyntax(
    _deepseek("calls begin"),
    _deepseek("calls end"),
    separator="",
    head=(_BEGIN, _SEP),
    tail=_END,
    markers=(_BEGIN, _SEP, _END),
    tools_in_system="text",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31, separator="\n", head=(f"{_BEGIN}function{_SEP}", "\n```json\n"), tail=f"\n```{_END}"
)
KIMI_K2 = ToolCallSyntax(
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    separator="",
    head=("<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
    tail="<|tool_call_end|>",
    markers=("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ids="kimi",
    ends_reasoning=True,
)
QWEN3_CODER = replace(
    HERMES,
    head=("<function=", ">\n"),
    tail="</function>",
    xml=XmlSyntax(("<parameter=", ">"), "</parameter>", padding="\n", after="\n", python_literals=True),
    bare_head=True,
    ends_reasoning=True,
)
GLM47 = ToolCallSyntax(
    "<tool_call>",
    head=("", ""),
    tail="</tool_call>",
    xml=XmlSyntax(("<arg_key>", "</arg_key><arg_value>"), "</arg_value>"),
    markers=("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
GLM45 = replace(
    GLM47,
    between="\n",
    head=("", "\n"),
    xml=XmlSyntax(("<arg_key>", "</arg_key>\n<arg_value>"), "</arg_value>", after="\n"),
)
MINIMAX_M2 = ToolCallSyntax(
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    opening="\n",
    separator="",
    head=('<invoke name="', '">\n'),
    tail="</invoke>\n",
    xml=XmlSyntax(('<parameter name="', '">'), "</parameter>", after="\n"),
)

_THINKING = ReasoningSyntax(THINK, END_THINK)
_TIGHT_THINKING = replace(_THINKING, after="")
_MISTRAL_THINKING = ReasoningSyntax("[THINK]", "[/THINK]", after="")
# Each parser's calls, and its reasoning if the template has <think>.
_FORMATS: dict[ParserChoice, tuple[ToolCallSyntax | None, ReasoningSyntax | None]] = {
    "auto": (None, _THINKING),  # nothing was detected
    "none": (None, None),
    "hermes": (HERMES, None),
    "qwen3": (HERMES, _THINKING),
    "qwen3_coder": (QWEN3_CODER, _THINKING),
    "qwen3_xml": (QWEN3_CODER, _THINKING),
    "llama3": (LLAMA3, None),
    "glm45": (GLM45, replace(_THINKING, before="\n", after="\n")),
    "glm47": (GLM47, _TIGHT_THINKING),
    "deepseek_v3": (DEEPSEEK_V3, _THINKING),
    "deepseek_v31": (DEEPSEEK_V31, _TIGHT_THINKING),
    "kimi_k2": (KIMI_K2, _TIGHT_THINKING),
    "minimax_m2": (MINIMAX_M2, _THINKING),
    "mistral": (MISTRAL_LIST, _THINKING),
    "granite": (GRANITE, _THINKING),
    "nemotron_json": (NEMOTRON, _THINKING),
    "phi4_mini_json": (PHI4_MINI, _THINKING),
    "smollm2": (SMOLLM2, _THINKING),
    "xlam": (XLAM, _THINKING),
}
_MARKERS = [THINK, END_THINK, _MISTRAL_THINKING.start, _MISTRAL_THINKING.end, *MISTRAL.all_markers]
_MARKERS += [marker for calls, _ in _FORMATS.values() if calls for marker in calls.all_markers]
# The first parser whose patterns are all in the template is the model's.
_TEMPLATE_PATTERNS: list[tuple[ParserChoice, tuple[str, ...]]] = [
    ("openai", (re.escape(CHANNEL), re.escape(MESSAGE))),
    ("kimi_k2", (r"<\|tool_calls_section_begin\|>|<\|im_system\|>tool_declare",)),
    ("minimax_m2", (MINIMAX_M2.start,)),
    ("deepseek_v3", (DEEPSEEK_V3.start, "```json")),
    ("deepseek_v31", (DEEPSEEK_V31.start,)),
    ("mistral", (r"\[TOOL_CALLS]|\[THINK]",)),
    ("qwen3_coder", ("<tool_call>", "<function=", "<parameter=")),
    ("glm47", ("<tool_call>", "</arg_key><arg_value>")),
    ("glm45", ("<tool_call>", "<arg_key>")),
    ("nemotron_json", (NEMOTRON.start,)),
    ("phi4_mini_json", (r"<\|/tool\|>|functools\[",)),
    ("granite", (r"<\|tool_call\|>", "start_of_role|JSON list")),
    ("smollm2", (r"<tool_call>\[",)),
    ("auto", ("<tool_call>", "<function=")),  # some other XML
    ("qwen3", ("<tool_call>", "think>")),
    ("hermes", ("<tool_call>",)),
    ("xlam", (r'\[\{\\?"name\\?": \\?"tool_call_name',)),
    ("llama3", (r"<\|python_tag\|>",)),
    ("llama3", ("ipython", '"parameters"')),
]


@dataclass(frozen=True)
class ChatFormat:
    """A model's markers. If the vocabulary has a token for a marker, only that token counts, and not its text."""

    calls: ToolCallSyntax | None
    reasoning: ReasoningSyntax | None
    tokens: Mapping[str, int]  # the markers that are tokens
    name: ParserChoice  # of the parser for its tool calls

    @classmethod
    def of(cls, parser: ParserChoice, templates: str, tokenizer: Tokenizer) -> "ChatFormat":
        added = {each.content: token for token, each in tokenizer.get_added_tokens_decoder().items()}
        name = _detect(templates) if parser == "auto" else parser
        if name == "openai":
            tokens = {marker: added[marker] for marker in HARMONY_MARKERS if marker in added}
            return cls(None, None, tokens, name)
        calls, reasoning = _FORMATS[name]
        if "think>" not in templates and parser != "qwen3":  # qwen3 is hermes with reasoning, whatever the template
            reasoning = None
        elif parser == "auto":
            reasoning = reasoning or _THINKING
        if name == "mistral":
            calls = MISTRAL if "[ARGS]" in templates or "[ARGS]" in added else calls
            if "[THINK]" in templates or ("[THINK]" in added and not reasoning):
                reasoning = _MISTRAL_THINKING
        elif name == "phi4_mini_json" and "functools[" in templates:
            calls = PHI4_FUNCTOOLS
        tokens = {marker: added[marker] for marker in _MARKERS if marker in added}
        return cls(calls, reasoning, tokens, name if calls else "none")

    @property
    def is_harmony(self) -> bool:
        """Then calls and reasoning are messages of their own, and have no syntax."""
        return self.name == "openai"

    @property
    def has_calls(self) -> bool:
        return self.name != "none"

    def reasoning_state(self, prompt: str, prefill: str | None) -> ReasoningState:
        """`prefill` is the assistant message that the output continues, if any."""
        if self.is_harmony:
            return "possible" if prefill is None else "impossible"
        if not self.reasoning:
            return "impossible"
        start, end = self.reasoning.start, self.reasoning.end
        if prefill is not None:
            return "begun" if prefill.rfind(start) > prefill.rfind(end) else "impossible"
        if (tail := prompt.rstrip()).endswith(end):
            return "ended" if prompt.endswith(end) and self.reasoning.after else "impossible"
        return "begun" if tail.endswith(start) else "possible"


def _detect(templates: str) -> ParserChoice:
    found = (name for name, patterns in _TEMPLATE_PATTERNS if all(re.search(each, templates) for each in patterns))
    return next(found, "auto")
