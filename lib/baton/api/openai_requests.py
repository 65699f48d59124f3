"""The bodies of OpenAI's two completion routes."""

import contextlib
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, WrapValidator, model_validator

from baton.api.answer import Answer
from baton.api.body import check_value
from baton.api.errors import invalid
from baton.api.model import ServedModel
from baton.api.options import Alternatives, Count, Fields, Options, is_absent
from baton.api.template import Message
from baton.core.job import MAX_ALTERNATIVES

# Fields that would change the answer and that Baton does not implement, with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "return_token_ids": (False,),
    **dict.fromkeys(["suffix", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens", "add_special_tokens"], ()),
    **dict.fromkeys(["tools", "functions", "audio", "web_search_options", "reasoning_effort", "documents"], ()),
    **dict.fromkeys(["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "grammar", "stop_regex", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["chat_template", "chat_template_kwargs", "cache_salt", "lora_path", "kv_transfer_params"], ()),
}


def _is_supported(name: str, value: Any) -> bool:
    if name in UNSUPPORTED:
        # By type too: in Python, 0 equals False and 1 equals True.
        return any(value == harmless and type(value) is type(harmless) for harmless in UNSUPPORTED[name])
    return not name.startswith("bootstrap_")


def _flag_or_count(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:  # which would have a fault for each side of the union
        raise ValueError(f"must be true, false or a number from 0 to {MAX_ALTERNATIVES}") from None


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAIRequest(Options):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Count | None = None
    logprobs: Annotated[Alternatives | bool | None, WrapValidator(_flag_or_count)] = None
    top_logprobs: Alternatives | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if not is_absent(value) and not _is_supported(name, value):
                accepted = " or ".join(map(json.dumps, UNSUPPORTED.get(name, ())))
                raise invalid(name, f"only {accepted} is supported" if accepted else "this field is not supported")
        return fields

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def alternatives(self) -> int | None:
        if self.logprobs is False or (self.logprobs is None and self.top_logprobs is None):
            return None
        return max(self.top_logprobs or 0, 0 if self.logprobs is True else self.logprobs or 0)


def _as_batch(prompt: Any) -> Any:
    prompts = prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    for each in prompts:
        if not each or not (isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) == {int})):
            raise ValueError("must be text or a list of token ids, or a list of those, and none may be empty")
    return prompts


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_batch)]

    def answer(self, model: ServedModel) -> Answer:
        return Answer(model, model.jobs(self.prompt, self, "prompt"), self.stop, continues_prompt=True)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"only text parts are supported, not {kind!r:.40}")
        if not isinstance(text := part.get(kind) or "", str):
            raise ValueError(f"a part's {kind} must be a string")
        texts.append(text)
    return "".join(texts)


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        for call in message.get("tool_calls", []):
            # Templates expect the arguments as an object, and the API carries them as JSON text.
            with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            check_value(call, "messages")
        return message


class ChatRequest(OpenAIRequest):
    messages: Annotated[list[ChatMessage], Field(fail_fast=True)]

    def answer(self, model: ServedModel) -> Answer:
        prompt = model.encode_chat([each.for_template() for each in self.messages])
        return Answer(model, [model.job(prompt, self, "messages")], self.stop, continues_prompt=False)
