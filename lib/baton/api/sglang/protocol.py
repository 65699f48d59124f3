"""The request and response types of SGLang's routes. Most /generate fields take one value, or one for each prompt."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import ConfigDict, Field, PlainValidator, TypeAdapter, WrapValidator, model_validator

from baton.api.errors import invalid
from baton.api.input.chat import MediaUrl
from baton.api.input.fields import TokenIdBatch, UnsupportedFields, reject_unsupported, token_id_lists
from baton.api.input.multimodal.attachments import Attachment, MediaKind
from baton.api.input.sampling_options import Int64, NumLogprobs, RequestModel, is_absent, whole_number
from baton.api.model import MAX_BATCH_CHOICES, ServedModel, check_prompt_logprobs, collect_batch
from baton.api.output.processor import OutputProcessor, PromptState
from baton.api.sglang.sampling_params import SGLangSamplingParams
from baton.protocol.job import MAX_HIDDEN_STATES, MAX_PROCESSOR_CHARACTERS, MAX_SALT_CHARACTERS, Job, LogitProcessorSpec

MAX_BATCH_HIDDEN_STATES = 8192  # they may all be buffered for a client that does not read
MAX_RID_CHARACTERS = 256

_FLAGS = ["background", "require_reasoning", "return_bytes", "return_entropy", "return_routed_experts"]
_UNSUPPORTED: UnsupportedFields = {
    **dict.fromkeys(_FLAGS, (False,)),
    **dict.fromkeys(["return_sampling_mask", "return_prompt_token_ids", "return_flat_raw_top_logprobs"], (False,)),
    **dict.fromkeys(["input_embeds", "audio_data", "positional_embed_overrides"], ()),
    **dict.fromkeys(["token_ids_logprob", "multi_item_delimiter_indices", "max_thinking_tokens"], ()),
    **dict.fromkeys(["lora_id", "kv_transfer_params"], ()),
}
_DEFAULT_SAMPLING = SGLangSamplingParams.model_validate({})
_PROCESSOR_NAME = r"^[A-Za-z_][A-Za-z0-9_.-]{0,127}$"
_VIDEO = "<video>"
_Url = str | MediaUrl


def _check_processor_name(value: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(value, str) or not re.fullmatch(_PROCESSOR_NAME, value):
        raise ValueError("must name a processor that is installed on the workers. Code and pickles are not accepted")
    return validate(value)


def one_or_list(kind: Any, allow_absent: bool = True) -> PlainValidator:
    """Accept one value or a list, whose entries may by default be absent. Unlike a union, it reports one error."""
    entry: Any = kind | None if allow_absent else kind
    listed: Any = Annotated[list[entry], Field(min_length=1, max_length=MAX_BATCH_CHOICES)]
    one, many = (TypeAdapter[Any](each, config=ConfigDict(strict=True)) for each in (kind | None, listed))

    def read(value: Any) -> Any:
        return None if allow_absent and is_absent(value) else whole_number(value)

    def validate(value: Any) -> Any:
        if isinstance(value, list):
            return many.validate_python(list(map(read, value[: MAX_BATCH_CHOICES + 1])))
        return one.validate_python(value)

    return PlainValidator(validate, json_schema_input_type=kind | listed)


def _token_ids(value: Any) -> Any:
    token_id_lists(value)
    return value  # as given, because its shape says whether this is a batch


_Text = Annotated[str, Field(min_length=1)]
_Rid = Annotated[str, Field(max_length=MAX_RID_CHARACTERS)]
_Salt = Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)]
_Start = Annotated[int, Field(ge=-1)]
_ProcessorName = Annotated[str, Field(pattern=_PROCESSOR_NAME), WrapValidator(_check_processor_name)]


def _urls(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < 2:
        return [_urls(each, depth + 1) for each in value]
    if not isinstance(url := value.get("url", value) if isinstance(value, dict) else value, str) and not is_absent(url):
        raise ValueError("must be a URL or base64, a list of those, or a list of lists for a batch, and not embeddings")
    return url or None


MediaData = Annotated[Any, PlainValidator(_urls, json_schema_input_type=_Url | list[_Url | list[_Url] | None])]


def attachments_by_prompt(value: Any, kind: MediaKind, prompts: int, is_batch: bool) -> list[list[Attachment]]:
    if not isinstance(value, list) or not any(value):
        return [[Attachment(kind, value)] if isinstance(value, str) else []] * prompts
    if not is_batch and not any(isinstance(each, list) for each in value):
        value = [value]
    if len(value) != prompts:
        raise invalid(f"{kind}_data", f"a list needs one entry for each of the {prompts} prompts")
    return [[Attachment(kind, url) for url in (each if isinstance(each, list) else [each]) if url] for each in value]


def order_attachments(
    prompt: str | list[int], placeholder: str, attachments: list[Attachment]
) -> tuple[str | list[int], list[Attachment]]:
    """Order them as the prompt does. A placeholder takes the next attachment, and `<video>` the next video."""
    if not isinstance(prompt, str) or _VIDEO not in prompt or attachments[-1].kind != "video":
        return prompt, attachments
    remaining, ordered = list(attachments), []
    for tag in re.findall(f"{re.escape(placeholder)}|{_VIDEO}", prompt)[: len(remaining)]:
        ordered.append(next((each for each in remaining if each.kind == "video" or tag != _VIDEO), remaining[0]))
        remaining.remove(ordered[-1])
    return prompt.replace(_VIDEO, placeholder), ordered + remaining


@dataclass(frozen=True)
class PromptItem:
    """One prompt of a request, with its own value of each field."""

    prompt: str | list[int]
    attachments: list[Attachment]
    sampling_params: SGLangSamplingParams = _DEFAULT_SAMPLING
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
            given = order_attachments(self.prompt, model.processor.placeholder, self.attachments)
        prompt, media = model.encode_prompt(*given, True, param)
        job = model.job(prompt, self.sampling_params, param, self.sampling_params.constraint())
        job.media = media
        job.cache_salt = self.cache_salt or job.cache_salt
        if self.extra_key:
            job.cache_salt = hashlib.sha256(json.dumps([job.cache_salt, self.extra_key]).encode()).hexdigest()
        # In SGLang a higher priority goes first, and in a job a lower one. The lowest int64 cannot be negated.
        job.priority = -max(job.priority if self.priority is None else self.priority, 1 - 2**63)
        if self.return_logprob:
            job.logprobs, job.scored_from = self.top_logprobs_num, self._prompt_logprobs_start(len(prompt))
        if self.return_hidden_states and not 0 < len(job.choices) * job.max_tokens <= MAX_HIDDEN_STATES:
            raise invalid("return_hidden_states", f"`n` times `max_new_tokens` must be from 1 to {MAX_HIDDEN_STATES}")
        job.hidden_states, job.processor = self.return_hidden_states, self._processor()
        return job

    def _prompt_logprobs_start(self, length: int) -> int | None:
        """The token at `logprob_start_len` is listed, but only the tokens after it have logprobs."""
        if self.logprob_start_len > length:
            raise invalid("logprob_start_len", f"it is beyond the prompt, which has {length} tokens")
        first = self.logprob_start_len + 1
        if not 0 < first < length:
            return None
        check_prompt_logprobs(length - first, self.top_logprobs_num, "logprob_start_len")
        return first

    def _processor(self) -> LogitProcessorSpec | None:
        if not (name := self.custom_logit_processor):
            return None
        params = self.sampling_params.custom_params_json
        if len(params) > (limit := MAX_PROCESSOR_CHARACTERS - len(name)):
            raise invalid("sampling_params.custom_params", f"as JSON, it may have {limit} characters at most")
        return LogitProcessorSpec(name, params)


class SessionParams(RequestModel):
    id: _Rid
    rid: _Rid = ""  # the turn to continue from, instead of the latest
    offset: Int64 = 0  # keep only this many tokens of the history, or drop this many if it is negative
    drop_previous_output: bool = False
    replace: bool = False  # without `rid`, the history is cleared


class GenerateRequest(RequestModel):
    model_config = ConfigDict(json_schema_extra={"oneOf": [{"required": ["text"]}, {"required": ["input_ids"]}]})

    text: Annotated[str | list[str], one_or_list(_Text, allow_absent=False)] = ""
    input_ids: Annotated[list[Any], PlainValidator(_token_ids, json_schema_input_type=TokenIdBatch)] = Field([])
    model: str | None = None
    stream: bool = False
    return_text_in_logprobs: bool = False
    rid: Annotated[str | list[str | None], one_or_list(_Rid)] = ""
    session_params: SessionParams | None = None
    image_data: MediaData = None
    video_data: MediaData = None
    # The remaining fields go to PromptItem.
    sampling_params: Annotated[Any, one_or_list(SGLangSamplingParams)] = None
    return_logprob: Annotated[Any, one_or_list(bool)] = None
    logprob_start_len: Annotated[Any, one_or_list(_Start)] = None
    top_logprobs_num: Annotated[Any, one_or_list(NumLogprobs)] = None
    return_hidden_states: Annotated[Any, one_or_list(bool)] = None
    custom_logit_processor: Annotated[Any, one_or_list(_ProcessorName)] = None
    cache_salt: Annotated[Any, one_or_list(_Salt)] = None
    extra_key: Annotated[Any, one_or_list(_Salt)] = None
    priority: Annotated[Any, one_or_list(Int64)] = None
    lora_path: Annotated[Any, one_or_list(_Rid)] = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        absent = {name for name, value in fields.items() if isinstance(value, list) and all(map(is_absent, value))}
        reject_unsupported({name: value for name, value in fields.items() if name not in absent}, _UNSUPPORTED)
        return fields

    @model_validator(mode="after")
    def _check_batch(self) -> "GenerateRequest":
        if bool(self.text) == bool(self.input_ids):
            raise invalid("text", "give either text or input_ids")
        for name in ["rid", *_PER_PROMPT_FIELDS]:
            if isinstance(value := getattr(self, name), list) and len(value) != len(self._prompts):
                raise invalid(name, f"a list needs one entry for each of the {len(self._prompts)} prompts")
        if self.session_params and self.has_several_choices:
            raise invalid("session_params", "a turn has one prompt and one choice")
        if self.session_params and self.items[0].attachments:
            raise invalid("session_params", "a session keeps only tokens, and so takes no image or video")
        return self

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or (not self.text and isinstance(self.input_ids[0], list))

    @property
    def has_several_choices(self) -> bool:
        return self.is_batch or self.items[0].sampling_params.n > 1

    @property
    def _prompts(self) -> list[Any]:
        prompts: Any = self.text or self.input_ids
        return prompts if self.is_batch else [prompts]

    @cached_property
    def items(self) -> list[PromptItem]:
        images = attachments_by_prompt(self.image_data, "image", len(self._prompts), self.is_batch)
        videos = attachments_by_prompt(self.video_data, "video", len(self._prompts), self.is_batch)
        items = []
        for number, prompt in enumerate(self._prompts):
            values = ((name, getattr(self, name)) for name in _PER_PROMPT_FIELDS)
            own = {name: value[number] if isinstance(value, list) else value for name, value in values}
            given = {name: value for name, value in own.items() if value is not None}
            items.append(PromptItem(prompt, images[number] + videos[number], **given))
        return items

    def rids(self, unique_id: str) -> list[list[str]]:
        """For each prompt, its own id followed by any other id that aborts it."""
        given = self.rid if isinstance(self.rid, list) else [None] * len(self._prompts)
        base = self.rid if isinstance(self.rid, str) and self.rid else unique_id
        if not self.is_batch:
            return [[given[0] or base]]
        return [[own] if own else [f"{base}_{number}", base] for number, own in enumerate(given)]

    def create_output(self, unique_id: str, model: ServedModel, items: Sequence[PromptItem] = ()) -> OutputProcessor:
        """A session passes its own `items`, whose prompt starts with the history."""
        items, param = items or self.items, "text" if self.text else "input_ids"
        attachments = [each for item in items for each in item.attachments]
        model.check_attachments(attachments, f"{attachments[0].kind}_data" if attachments else "image_data")
        jobs = collect_batch((item.job(model, param) for item in items), param)
        if sum(len(job.choices) * job.max_tokens for job in jobs if job.hidden_states) > MAX_BATCH_HIDDEN_STATES:
            raise invalid("return_hidden_states", f"a batch may ask for {MAX_BATCH_HIDDEN_STATES} in all")
        states = [PromptState(job, item.sampling_params.stops(), True) for job, item in zip(jobs, items, strict=True)]
        return OutputProcessor(unique_id, model, states)


_PER_PROMPT_FIELDS = [name for name in PromptItem.__annotations__ if name not in ("prompt", "attachments")]


class AbortRequest(RequestModel):
    rid: str = ""
    abort_all: bool = False


LogprobTuple = tuple[float | None, int, str | None]  # logprob, token id, and the token's text if it was requested


class FinishReason(Struct, omit_defaults=True):
    type: Literal["stop", "length", "abort"]
    matched: str | int | None = None
    length: int | None = None
    message: str | None = None


class MetaInfo(Struct):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float | UnsetType = UNSET
    input_token_logprobs: list[LogprobTuple] | UnsetType = UNSET
    output_token_logprobs: list[LogprobTuple] | UnsetType = UNSET
    input_top_logprobs: list[list[LogprobTuple] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[LogprobTuple]] | UnsetType = UNSET
    normalized_prompt_logprob: float | UnsetType | None = UNSET
    hidden_states: list[list[float | list[float]]] | UnsetType = UNSET


class GenerateResponse(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET  # in a stream of several choices


class AbortResponse(Struct):
    aborted: int  # prompts


class ModelInfo(Struct):
    model_path: str
    tokenizer_path: str
    is_generation: bool
