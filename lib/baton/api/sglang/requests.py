"""The body of /generate. Most of its fields take one value for the whole batch, or a list with one for each prompt."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PlainValidator, TypeAdapter, WrapValidator, model_validator

from baton.api.errors import invalid
from baton.api.input.fields import Harmless, refuse_unsupported
from baton.api.input.multimodal.attachments import Attachment
from baton.api.input.sampling_options import Alternatives, Int64, RequestModel, TokenId, is_absent, whole_number
from baton.api.input.token_ids import is_id_list
from baton.api.model import MAX_BATCH_CHOICES, ServedModel, as_batch
from baton.api.output.processor import OutputProcessor, PromptState
from baton.api.sglang.attachments import MediaData, by_prompt, in_order
from baton.api.sglang.sampling import SGLangSamplingParams
from baton.protocol.job import (
    MAX_HIDDEN_STATES,
    MAX_PROCESSOR_CHARACTERS,
    MAX_PROMPT_LOGPROBS,
    MAX_SALT_CHARACTERS,
    Job,
    LogitProcessorSpec,
)

MAX_BATCH_HIDDEN_STATES = 8192  # all of which may be held for a client that does not read
MAX_RID_CHARACTERS = 256

_FLAGS = ["background", "require_reasoning", "return_bytes", "return_entropy", "return_routed_experts"]
_UNSUPPORTED: Harmless = {
    **dict.fromkeys(_FLAGS, (False,)),
    **dict.fromkeys(["return_sampling_mask", "return_prompt_token_ids", "return_flat_raw_top_logprobs"], (False,)),
    **dict.fromkeys(["input_embeds", "audio_data", "positional_embed_overrides"], ()),
    **dict.fromkeys(["token_ids_logprob", "multi_item_delimiter_indices", "max_thinking_tokens"], ()),
    **dict.fromkeys(["lora_id", "kv_transfer_params"], ()),
}
_USUAL_SAMPLING = SGLangSamplingParams.model_validate({})
_PROCESSOR_NAME = r"^[A-Za-z_][A-Za-z0-9_.-]{0,127}$"


def _only_a_name(value: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(value, str) or not re.fullmatch(_PROCESSOR_NAME, value):
        raise ValueError("must name a processor that is installed on the workers. Code and pickles are refused")
    return validate(value)


def one_or_list(kind: Any, gaps: bool = True) -> PlainValidator:
    """As a union, but a fault is reported once, under the field's own name. With `gaps`, entries may be absent."""
    entry: Any = kind | None if gaps else kind
    listed: Any = Annotated[list[entry], Field(min_length=1, max_length=MAX_BATCH_CHOICES)]
    one, many = (TypeAdapter[Any](each, config=ConfigDict(strict=True)) for each in (kind | None, listed))

    def read(value: Any) -> Any:
        return None if gaps and is_absent(value) else whole_number(value)

    def validate(value: Any) -> Any:
        if isinstance(value, list):
            return many.validate_python(list(map(read, value[: MAX_BATCH_CHOICES + 1])))
        return one.validate_python(value)

    return PlainValidator(validate, json_schema_input_type=kind | listed)


def _token_ids(value: Any) -> Any:
    prompts = value if isinstance(value, list) and isinstance(value[0], list) else [value]
    if len(prompts) > MAX_BATCH_CHOICES:
        raise ValueError(f"a batch may have at most {MAX_BATCH_CHOICES} prompts")
    if not all(map(is_id_list, prompts)):
        raise ValueError("must be a list of token ids, or a list of those, and none may be empty")
    return value


_Text = Annotated[str, Field(min_length=1)]
_Ids = Annotated[list[TokenId], Field(min_length=1)]
_IdLists = _Ids | Annotated[list[_Ids], Field(min_length=1, max_length=MAX_BATCH_CHOICES)]
_Rid = Annotated[str, Field(max_length=MAX_RID_CHARACTERS)]
_Salt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]
_Start = Annotated[int, Field(ge=-1)]
_ProcessorName = Annotated[str, Field(pattern=_PROCESSOR_NAME), WrapValidator(_only_a_name)]


@dataclass(frozen=True)
class Item:
    """One prompt of a request, with its share of each field."""

    prompt: str | list[int]
    attachments: list[Attachment]
    sampling_params: SGLangSamplingParams = _USUAL_SAMPLING
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    return_hidden_states: bool = False
    custom_logit_processor: str | None = None
    cache_salt: str = ""
    extra_key: str = ""
    priority: int | None = None
    lora_path: str | None = None

    def job(self, model: ServedModel, param: str) -> Job:
        model = model.named(self.lora_path, "lora_path")
        given = self.prompt, self.attachments
        if model.processor and self.attachments:
            given = in_order(self.prompt, model.processor.placeholder, self.attachments)
        prompt, media = model.encode_prompt(*given, True, param)
        job = model.job(prompt, self.sampling_params, param, self.sampling_params.constraint())
        job.media = media
        job.cache_salt = self.cache_salt or job.cache_salt
        if self.extra_key:
            job.cache_salt = hashlib.sha256(json.dumps([job.cache_salt, self.extra_key]).encode()).hexdigest()
        # SGLang admits the higher first, and a job the lower. The lowest 64-bit integer has no negative.
        job.priority = -max(job.priority if self.priority is None else self.priority, 1 - 2**63)
        if self.return_logprob:
            job.logprobs, job.scored_from = self.top_logprobs_num, self._scored_from(len(prompt))
        if self.return_hidden_states and not 0 < len(job.choices) * job.max_tokens <= MAX_HIDDEN_STATES:
            raise invalid("return_hidden_states", f"`n` times `max_new_tokens` must be from 1 to {MAX_HIDDEN_STATES}")
        job.hidden_states, job.processor = self.return_hidden_states, self._processor()
        return job

    def _scored_from(self, length: int) -> int | None:
        """The token at `logprob_start_len` is listed, but only those after it have scores."""
        if self.logprob_start_len > length:
            raise invalid("logprob_start_len", f"it is beyond the prompt, which has {length} tokens")
        first = self.logprob_start_len + 1
        if not 0 < first < length:
            return None
        if (length - first) * (1 + self.top_logprobs_num) > MAX_PROMPT_LOGPROBS:
            reason = f"a prompt may have at most {MAX_PROMPT_LOGPROBS} scores, alternatives included"
            raise invalid("logprob_start_len", reason)
        return first

    def _processor(self) -> LogitProcessorSpec | None:
        if not (name := self.custom_logit_processor):
            return None
        params = self.sampling_params.custom_params_json
        if len(params) > (room := MAX_PROCESSOR_CHARACTERS - len(name)):
            raise invalid("sampling_params.custom_params", f"as JSON, it may have {room} characters at most")
        return LogitProcessorSpec(name, params)


class SessionParams(RequestModel):
    id: _Rid
    rid: _Rid = ""  # the turn to go on from, in place of the latest
    offset: Int64 = 0  # only this many tokens of the history are kept, or all but this many if it is negative
    drop_previous_output: bool = False
    replace: bool = False  # without `rid`, the history is cleared


class GenerateRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"oneOf": [{"required": ["text"]}, {"required": ["input_ids"]}]})

    text: Annotated[str | list[str], one_or_list(_Text, gaps=False)] = ""
    input_ids: Annotated[list[Any], PlainValidator(_token_ids, json_schema_input_type=_IdLists)] = Field([])
    model: str | None = None
    stream: bool = False
    return_text_in_logprobs: bool = False
    rid: Annotated[str | list[str | None], one_or_list(_Rid)] = ""
    session_params: SessionParams | None = None
    image_data: MediaData = None
    video_data: MediaData = None
    # The rest go to Item.
    sampling_params: Annotated[Any, one_or_list(SGLangSamplingParams)] = None
    return_logprob: Annotated[Any, one_or_list(bool)] = None
    logprob_start_len: Annotated[Any, one_or_list(_Start)] = None
    top_logprobs_num: Annotated[Any, one_or_list(Alternatives)] = None
    return_hidden_states: Annotated[Any, one_or_list(bool)] = None
    custom_logit_processor: Annotated[Any, one_or_list(_ProcessorName)] = None
    cache_salt: Annotated[Any, one_or_list(_Salt)] = None
    extra_key: Annotated[Any, one_or_list(_Salt)] = None
    priority: Annotated[Any, one_or_list(Int64)] = None
    lora_path: Annotated[Any, one_or_list(_Rid)] = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        gaps = {name for name, value in fields.items() if isinstance(value, list) and all(map(is_absent, value))}
        refuse_unsupported({name: value for name, value in fields.items() if name not in gaps}, _UNSUPPORTED)
        return fields

    @model_validator(mode="after")
    def _check_batch(self) -> "GenerateRequest":
        if bool(self.text) == bool(self.input_ids):
            raise invalid("text", "give either text or input_ids")
        for name in ["rid", *_ITEM_FIELDS]:
            if isinstance(value := getattr(self, name), list) and len(value) != len(self._prompts):
                raise invalid(name, f"a list needs one entry for each of the {len(self._prompts)} prompts")
        if self.session_params and (self.is_batch or self.items[0].sampling_params.n > 1):
            raise invalid("session_params", "a turn has one prompt and one answer")
        if self.session_params and self.items[0].attachments:
            raise invalid("session_params", "a session keeps only tokens, and so takes no image or video")
        return self

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or (not self.text and isinstance(self.input_ids[0], list))

    @property
    def _prompts(self) -> list[Any]:
        prompts: Any = self.text or self.input_ids
        return prompts if self.is_batch else [prompts]

    @cached_property
    def items(self) -> list[Item]:
        items, shape = [], (len(self._prompts), self.is_batch)
        images, videos = (
            by_prompt(self.image_data, *shape, "image_data"),
            by_prompt(self.video_data, *shape, "video_data"),
        )
        for number, prompt in enumerate(self._prompts):
            values = ((name, getattr(self, name)) for name in _ITEM_FIELDS)
            own = {name: value[number] if isinstance(value, list) else value for name, value in values}
            seen = [Attachment("image", url) for url in images[number]] + [
                Attachment("video", url) for url in videos[number]
            ]
            items.append(Item(prompt, seen, **{name: value for name, value in own.items() if value is not None}))
        return items

    def rids(self, unique_id: str) -> list[list[str]]:
        """Each prompt's own id, and then any other by which it can be aborted."""
        given = self.rid if isinstance(self.rid, list) else [None] * len(self._prompts)
        stem = self.rid if isinstance(self.rid, str) and self.rid else unique_id
        if not self.is_batch:
            return [[given[0] or stem]]
        return [[own] if own else [f"{stem}_{number}", stem] for number, own in enumerate(given)]

    def answer(self, unique_id: str, model: ServedModel) -> OutputProcessor:
        return self.answer_to(self.items, unique_id, model)

    def answer_to(self, items: list[Item], unique_id: str, model: ServedModel) -> OutputProcessor:
        param = "text" if self.text else "input_ids"
        attachments = [each for item in items for each in item.attachments]
        model.expect(attachments, "video_data" if attachments and attachments[0].kind == "video" else "image_data")
        jobs = as_batch((item.job(model, param) for item in items), param)
        if sum(len(job.choices) * job.max_tokens for job in jobs if job.hidden_states) > MAX_BATCH_HIDDEN_STATES:
            raise invalid("return_hidden_states", f"a batch may ask for {MAX_BATCH_HIDDEN_STATES} in all")
        tasks = [PromptState(job, item.sampling_params.stops(), True) for job, item in zip(jobs, items, strict=True)]
        return OutputProcessor(unique_id, model, tasks)


_ITEM_FIELDS = [name for name in Item.__annotations__ if name not in ("prompt", "attachments")]


class AbortRequest(RequestModel):
    rid: str = ""
    abort_all: bool = False
