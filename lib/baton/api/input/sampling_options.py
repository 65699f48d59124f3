"""The base class of all request bodies, and the sampling options that every generation API shares."""

from itertools import islice
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from baton.protocol.job import MAX_CHOICES, MAX_SALT_CHARACTERS, MAX_TOP_LOGPROBS

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256
MAX_LOGIT_BIASES = 1024

Count = Annotated[int, Field(ge=0)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
TokenId = Annotated[int, Field(ge=0)]
_STOP_LIMIT = Field(max_length=MAX_STOP_STRINGS)
_ABSENT: tuple[object, ...] = (None, "", [], {})


def is_absent(value: object) -> bool:
    return value in _ABSENT


def whole_number(value: Any) -> Any:
    """JSON has only one number type, so 256.0 counts as an integer."""
    return int(value) if type(value) is float and value.is_integer() else value


def _stop_list(stop: Any) -> Any:
    if isinstance(stop, list):
        return list(islice((text for text in stop if text not in ("", None)), MAX_STOP_STRINGS + 1))
    return [stop]


def _check_bias_count(biases: Any) -> Any:
    # pydantic would check a mapping's length only after building an error for every bad entry.
    if isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES:
        raise ValueError(f"may have at most {MAX_LOGIT_BIASES} entries")
    return biases


class RequestModel(BaseModel):
    """Null and empty values count as absent, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be an object")
        present = {}
        for name, value in fields.items():  # This runs for every message, so it calls as little as it can.
            if value not in _ABSENT:
                present[name] = whole_number(value) if type(value) is float else value
        return present


class SamplingDefaults(RequestModel):
    """The options for which generation_config.json may give a default."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0


class SamplingOptions(SamplingDefaults):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    priority: Int64 = 0
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_CHARACTERS)] = ""
    seed: Int64 | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]],
        BeforeValidator(_check_bias_count),
        Field(json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}, "maxProperties": MAX_LOGIT_BIASES}),
    ] = Field(default_factory=dict)
    stop: Annotated[
        list[StopString],
        _STOP_LIMIT,
        BeforeValidator(_stop_list, json_schema_input_type=StopString | Annotated[list[StopString], _STOP_LIMIT]),
    ] = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=MAX_STOP_TOKENS)] = Field(default_factory=list)
    ignore_eos: bool = False

    def token_limit(self) -> int | None:
        return self.max_tokens

    def num_logprobs(self) -> int | None:
        """How many top logprobs to return for each token, or None to return no logprobs."""
        return None

    def prompt_logprobs_start(self) -> int | None:
        """The first prompt position whose logprob is returned, or None."""
        return None
