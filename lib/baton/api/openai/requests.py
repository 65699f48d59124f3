"""The bodies of OpenAI's two completion routes."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationError, WrapValidator, model_validator

from baton.api.answer import Answer, Task
from baton.api.conversation import Conversation, Messages
from baton.api.errors import invalid
from baton.api.model import MAX_BATCH_CHOICES, ServedModel, as_batch
from baton.api.options import Alternatives, Count, Fields, Options, TokenId, is_absent
from baton.core.job import MAX_ALTERNATIVES

MAX_ECHO_CHARACTERS = 16 << 20

# Fields that would change the answer and that Baton does not implement, with the values that change nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "min_tokens": (0,),
    "use_beam_search": (False,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "no_stop_trim": (False,),
    "return_token_ids": (False,),
    **dict.fromkeys(["suffix", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["tools", "functions", "audio", "web_search_options", "reasoning_effort", "documents"], ()),
    **dict.fromkeys(["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "grammar", "stop_regex", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["chat_template", "lora_path", "kv_transfer_params"], ()),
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


class OpenAIFields(Fields):
    model: str | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, value in fields.items():
            if not is_absent(value) and not _is_supported(name, value):
                accepted = " or ".join(map(json.dumps, UNSUPPORTED.get(name, ())))
                raise invalid(name, f"only {accepted} is supported" if accepted else "this field is not supported")
        return fields

    def encode_prompt(self, model: ServedModel, prompt: str, limit: int | None = None) -> list[int]:
        return model.encode_text(prompt, self.add_special_tokens is not False, "prompt", limit)


class OpenAIRequest(Options, OpenAIFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Count | None = None
    logprobs: Annotated[Alternatives | bool | None, WrapValidator(_flag_or_count)] = None
    top_logprobs: Alternatives | None = None

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def alternatives(self) -> int | None:
        if self.logprobs is False or (self.logprobs is None and self.top_logprobs is None):
            return None
        return max(self.top_logprobs or 0, 0 if self.logprobs is True else self.logprobs or 0)


def _as_batch(prompt: Any) -> Any:
    prompts = prompt if isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) > MAX_BATCH_CHOICES:
        raise ValueError(f"a batch may have at most {MAX_BATCH_CHOICES} prompts")
    for each in prompts:
        if not each or not (isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) == {int})):
            raise ValueError("must be text or a list of token ids, or a list of those, and none may be empty")
    return prompts


_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[TokenId], Field(min_length=1)]
_Prompts = _Prompt | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_BATCH_CHOICES)]


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_batch, json_schema_input_type=_Prompts)]
    echo: bool = False

    def scored_from(self) -> int | None:
        return 1 if self.echo and self.alternatives() is not None else None

    def answer(self, unique_id: str, model: ServedModel) -> Answer:
        prompts = (self.encode_prompt(model, each) if isinstance(each, str) else each for each in self.prompt)
        jobs = as_batch((model.job(prompt, self, "prompt") for prompt in prompts), "prompt")
        echoes = self._echoes(model) if self.echo else [None] * len(jobs)
        tasks = [Task(job, self.stop, True, echo) for job, echo in zip(jobs, echoes, strict=True)]
        return Answer(unique_id, model, tasks)

    def _echoes(self, model: ServedModel) -> list[str]:
        echoes, characters = [], 0
        for each in self.prompt:
            echoes.append(each if isinstance(each, str) else model.decode(each))
            characters += self.n * len(echoes[-1])
            if characters > MAX_ECHO_CHARACTERS:
                raise invalid("echo", f"a reply may repeat at most {MAX_ECHO_CHARACTERS} characters, over all choices")
        return echoes


class ChatRequest(OpenAIRequest, Conversation):
    messages: Annotated[Messages, Field(min_length=1)]
    echo: Literal[False] = False

    def answer(self, unique_id: str, model: ServedModel) -> Answer:
        return self.chat(bool(self.add_special_tokens)).answer(unique_id, model, self)
