"""Renders gpt-oss's prompts with openai-harmony, which defines the format that the models were trained on.

The checkpoint's Jinja template only approximates that: it drops text beside a call, and descriptions in nested schemas.

The library downloads its vocabulary unless TIKTOKEN_ENCODINGS_BASE names a folder that has it. So the vocabulary is
written there from the checkpoint's own tokenizer. The library checks the file's hash, and refuses any other vocabulary.
"""

import base64
import json
import logging
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import openai_harmony as harmony
from openai_harmony import Author, Message, ReasoningEffort, Role
from tokenizers import Tokenizer

from baton.api.errors import invalid
from baton.api.input.chat_template.harmony_schemas import renderable_tools
from baton.api.input.chat_template.messages import ToolSchema
from baton.api.input.chat_template.template import ChatTemplate, TemplateMessage
from baton.api.output.detokenizer import BYTE_OF
from baton.api.output.parsers.formats import CONSTRAIN
from baton.protocol.model_card import ModelCard

log = logging.getLogger(__name__)

MAX_TOOLS_CHARACTERS = 1 << 20  # The library holds the GIL while it tokenizes them.
_RANKS = 199_998  # the tokens of o200k_base
_FOLDER_VARIABLE = "TIKTOKEN_ENCODINGS_BASE"
_EFFORTS = {
    **dict.fromkeys(["none", "minimal", "low"], ReasoningEffort.LOW),
    "medium": ReasoningEffort.MEDIUM,
    **dict.fromkeys(["high", "xhigh", "max"], ReasoningEffort.HIGH),
}
_LONG_RUN = re.compile(r"\S{256,}|\s{256,}")  # The library's time for a word grows with the square of its length.
_environment_lock = threading.Lock()


def load_encoding(tokenizer: Tokenizer) -> harmony.HarmonyEncoding | None:
    """Return None if the tokenizer's vocabulary is not gpt-oss's."""
    if tokenizer.get_vocab_size() < _RANKS:
        return None
    tokens = (bytes(BYTE_OF.get(char, 0) for char in tokenizer.id_to_token(rank) or "") for rank in range(_RANKS))
    lines = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    with tempfile.TemporaryDirectory() as folder, _environment_lock:
        Path(folder, "o200k_base.tiktoken").write_bytes(lines)
        before, os.environ[_FOLDER_VARIABLE] = os.environ.get(_FOLDER_VARIABLE), folder
        try:
            return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
        except harmony.HarmonyError as error:
            log.warning("Prompts will come from the chat template. openai-harmony refused the vocabulary: %s", error)
            return None
        finally:
            del os.environ[_FOLDER_VARIABLE]
            os.environ.update({} if before is None else {_FOLDER_VARIABLE: before})


class _Placeholders:
    """Stand in for the client's texts, which the library would only copy, and would tokenize with the GIL held."""

    def __init__(self) -> None:
        self._prefix = secrets.token_hex(8)
        self._texts: list[str] = []

    def hide(self, text: str) -> str:
        self._texts.append(text)
        return f"{self._prefix}{len(self._texts) - 1}_"

    def hide_long_runs(self, value: Any) -> Any:
        if isinstance(value, str):
            return _LONG_RUN.sub(lambda run: self.hide(run[0]), value)
        if isinstance(value, dict):
            return {self.hide_long_runs(key): self.hide_long_runs(each) for key, each in value.items()}
        return [self.hide_long_runs(each) for each in value] if isinstance(value, list) else value

    def restore(self, prompt: str) -> str:
        return re.sub(rf"{self._prefix}(\d+)_", lambda found: self._texts[int(found[1])], prompt)


class HarmonyTemplate(ChatTemplate):
    """It takes the same variables as the checkpoint's template: `reasoning_effort` and `model_identity`."""

    def __init__(self, card: ModelCard, special_tokens: dict[str, str], encoding: harmony.HarmonyEncoding) -> None:
        super().__init__(card, special_tokens)
        self.reads_tools, self.reasoning_key, self._encoding = True, "reasoning_content", encoding

    def _render(self, messages: list[TemplateMessage], variables: Mapping[str, Any], param: str) -> str:
        texts, tools = _Placeholders(), variables["tools"] or []
        if len(json.dumps(tools, ensure_ascii=False)) > MAX_TOOLS_CHARACTERS:
            raise invalid("tools", f"may have at most {MAX_TOOLS_CHARACTERS} characters in all")
        system = _system_message(variables, texts)
        try:
            conversation = harmony.Conversation.from_messages([system, *_messages(messages, tools, texts)])
            config = harmony.RenderConversationConfig(auto_drop_analysis=False)
            if variables["add_generation_prompt"]:
                tokens = self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config)
            else:
                tokens = self._encoding.render_conversation(conversation, config)
        except (ValueError, RuntimeError) as error:
            raise invalid(param, f"Harmony has no form for them: {error}") from None
        return texts.restore(self._encoding.decode(tokens))


def _system_message(variables: Mapping[str, Any], texts: _Placeholders) -> Message:
    effort = variables.get("reasoning_effort", "low" if variables.get("enable_thinking") is False else "medium")
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
    content = harmony.SystemContent(reasoning_effort=_EFFORTS[effort], conversation_start_date=str(date.today()))
    if identity := variables.get("model_identity"):
        content.model_identity = texts.hide(str(identity))
    return Message.from_role_and_content(Role.SYSTEM, content)


def _messages(messages: list[TemplateMessage], tools: list[ToolSchema], texts: _Placeholders) -> Iterator[Message]:
    """Raise ValueError for what Harmony has no form for. PromptBuilder then rewrites the conversation."""
    if not all(isinstance(message["content"], str) for message in messages):
        raise ValueError("content must be text")
    instructions = messages[0]["content"] if messages[0]["role"] == "system" else None
    if instructions or tools:
        yield _developer_message(
            instructions and texts.hide(instructions), texts.hide_long_runs(renderable_tools(tools))
        )
    # Reasoning is shown until a later message gives the final answer.
    finals = (at for at, it in enumerate(messages[:-1]) if it["role"] == "assistant" and "tool_calls" not in it)
    last_final, called = max(finals, default=-1), None
    for at, message in enumerate(messages):
        role, content = message["role"], texts.hide(message["content"])
        if role == "tool":
            if not called:
                raise ValueError("a tool's result must follow its call")
            result = Message.from_author_and_content(Author.new(Role.TOOL, called), content)
            yield result.with_channel("commentary").with_recipient("assistant")
        elif role == "user":
            yield Message.from_role_and_content(Role.USER, content)
        elif role == "system" and at:
            yield _developer_message(content, [])
        called = None
        if role != "assistant":
            continue
        if at > last_final and (reasoning := message.get("reasoning_content")):
            yield _assistant_message("analysis", texts.hide(reasoning))
        if "tool_calls" not in message:
            yield _assistant_message("final", content)
            continue
        if len(message["tool_calls"]) > 1:
            raise ValueError("a turn has one call")
        if message["content"]:
            yield _assistant_message("commentary", content)
        function = message["tool_calls"][0]["function"]
        called, arguments = f"functions.{texts.hide(function['name'])}", function["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))  # as the models write them
        call = _assistant_message("commentary", texts.hide(arguments))
        yield call.with_recipient(called).with_content_type(f"{CONSTRAIN}json")


def _developer_message(instructions: str | None, tools: list[ToolSchema]) -> Message:
    content = harmony.DeveloperContent(instructions=instructions or None)
    if functions := [{"description": ""} | tool["function"] for tool in tools]:
        content.with_function_tools([harmony.ToolDescription(**function) for function in functions])
    return Message.from_role_and_content(Role.DEVELOPER, content)


def _assistant_message(channel: str, text: str) -> Message:
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)
