"""The bodies of OpenAI's two completion routes."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, ValidationError, WrapValidator, model_validator

from baton.api.errors import invalid
from baton.api.input.chat import Chat, Conversation, Messages
from baton.api.input.fields import Harmless, refuse_unsupported
from baton.api.input.sampling_options import Alternatives, Count, RequestModel, SamplingOptions, TokenId
from baton.api.input.structured_output.constraints import Constraint
from baton.api.input.token_ids import is_id_list
from baton.api.model import MAX_BATCH_CHOICES, ServedModel, as_batch
from baton.api.openai.constraints import ConstraintFields
from baton.api.openai.tools import ToolFields
from baton.api.output.processor import OutputProcessor, PromptState
from baton.protocol.job import MAX_TOP_LOGPROBS

MAX_ECHO_CHARACTERS = 16 << 20

UNSUPPORTED: Harmless = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "min_tokens": (0,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_hidden_states"], (False,)),
    **dict.fromkeys(["suffix", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["functions", "audio", "web_search_options", "documents"], ()),
    **dict.fromkeys(["structural_tag", "stop_regex", "bad_words", "allowed_token_ids"], ()),
    **dict.fromkeys(["custom_logit_processor", "logits_processors"], ()),
    **dict.fromkeys(["chat_template", "lora_path", "kv_transfer_params"], ()),
    "mm_processor_kwargs": (),
}
_ONLY_IN_CHAT: Harmless = {"tools": (), "tool_choice": ("none", "auto")}


def _flag_or_count(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValidationError:  # which would have a fault for each side of the union
        raise ValueError(f"must be true, false or a number from 0 to {MAX_TOP_LOGPROBS}") from None


class StreamOptions(RequestModel):
    include_usage: bool = False


class OpenAIFields(RequestModel):
    model: str | None = None
    add_special_tokens: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(fields, UNSUPPORTED)
        return fields

    def encode_prompt(self, model: ServedModel, prompt: str, limit: int | None = None) -> list[int]:
        return model.encode_text(prompt, self.add_special_tokens is not False, "prompt", limit)


class ChatFields(OpenAIFields, Conversation, ToolFields):
    separate_reasoning: bool = True

    def chat(self, constraint: Constraint | None = None) -> Chat:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Chat(
            self.messages,
            self.toolset(),
            constraint,
            self.thinking(),
            self.ending(),
            effort | self.chat_template_kwargs,
            add_special_tokens=bool(self.add_special_tokens),
            splits_reasoning=self.separate_reasoning,
        )


class OpenAIRequest(SamplingOptions, OpenAIFields, ConstraintFields):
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
        if not each or not (isinstance(each, str) or is_id_list(each)):
            raise ValueError("must be text or a list of token ids, or a list of those, and none may be empty")
    return prompts


_Prompt = Annotated[str, Field(min_length=1)] | Annotated[list[TokenId], Field(min_length=1)]
_Prompts = _Prompt | Annotated[list[_Prompt], Field(min_length=1, max_length=MAX_BATCH_CHOICES)]


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_as_batch, json_schema_input_type=_Prompts)]
    echo: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_tools(cls, fields: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(fields, _ONLY_IN_CHAT)
        return fields

    def scored_from(self) -> int | None:
        return 1 if self.echo and self.alternatives() is not None else None

    def answer(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        prompts = (self.encode_prompt(model, each) if isinstance(each, str) else each for each in self.prompt)
        constraint = self.constraint()
        jobs = as_batch((model.job(prompt, self, "prompt", constraint) for prompt in prompts), "prompt")
        echoes = self._echoes(model) if self.echo else [None] * len(jobs)
        tasks = [PromptState(job, self.stop, True, echo) for job, echo in zip(jobs, echoes, strict=True)]
        return OutputProcessor(unique_id, model, tasks)

    def _echoes(self, model: ServedModel) -> list[str]:
        echoes, characters = [], 0
        for each in self.prompt:
            echoes.append(each if isinstance(each, str) else model.decode(each))
            characters += self.n * len(echoes[-1])
            if characters > MAX_ECHO_CHARACTERS:
                raise invalid("echo", f"a reply may repeat at most {MAX_ECHO_CHARACTERS} characters, over all choices")
        return echoes


# pydantic's mypy plugin finds its own generated methods in both bases.
class ChatRequest(OpenAIRequest, ChatFields):  # type: ignore[misc, unused-ignore]
    messages: Annotated[Messages, Field(min_length=1)]
    echo: Literal[False] = False

    def answer(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        return self.chat(self.constraint()).answer(unique_id, model, self)
