"""Field types, validators and base models that the request bodies of several APIs share."""

import json
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from baton.api.errors import invalid
from baton.api.input.sampling_options import RequestModel, TokenId, is_absent

MAX_BATCH_PROMPTS = 2048
FAIL_FAST = Field(fail_fast=True)

_TokenIds = Annotated[list[TokenId], Field(min_length=1)]
_Prompt = Annotated[str, Field(min_length=1)] | _TokenIds
_BATCH = Field(min_length=1, max_length=MAX_BATCH_PROMPTS)
TokenIdBatch = _TokenIds | Annotated[list[_TokenIds], _BATCH]
TextBatch = str | Annotated[list[str], _BATCH]
_PromptBatch = _Prompt | Annotated[list[_Prompt], _BATCH]
UnsupportedFields = Mapping[str, tuple[Any, ...]]  # each field, with the values that are accepted as they do nothing


def is_id_list(value: object) -> bool:
    """Whether it is a non-empty list of ints. It compares types, because True would pass for 1."""
    return isinstance(value, list) and set(map(type, value)) == {int}


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise invalid(param, f"token ids must be from 0 to {vocab_size - 1}")


def prompt_list(value: Any) -> list[Any]:
    """Turn a field that holds one prompt (text or token ids) or a batch of prompts into a list of prompts."""
    prompts = value if isinstance(value, list) and value and type(value[0]) is not int else [value]
    if len(prompts) > MAX_BATCH_PROMPTS:
        raise ValueError(f"a batch may have at most {MAX_BATCH_PROMPTS} prompts")
    return prompts


def token_id_lists(value: Any) -> list[list[int]]:
    if not all(map(is_id_list, prompts := prompt_list(value))):
        raise ValueError("must be a list of token ids, or a list of those, and none may be empty")
    return prompts


def _check_prompts(value: Any) -> list[str | list[int]]:
    prompts = prompt_list(value)
    if not all(each and (isinstance(each, str) or is_id_list(each)) for each in prompts):
        raise ValueError("must be text or a list of token ids, or a list of those, and none may be empty")
    return prompts


Prompts = Annotated[list[str | list[int]], PlainValidator(_check_prompts, json_schema_input_type=_PromptBatch)]


def string_shorthand(expand: Callable[[str], Any], json_type: Any) -> BeforeValidator:
    """A validator for a field that also accepts a string, which `expand` turns into the field's full form."""
    return BeforeValidator(lambda it: expand(it) if isinstance(it, str) else it, json_schema_input_type=json_type)


def union_error(message: str) -> WrapValidator:
    """A validator that gives a union one error message. pydantic would give one for each member."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(check)


def reject_unsupported(fields: Mapping[str, Any], unsupported: UnsupportedFields, prefix: str = "") -> None:
    """Reject fields that would change the output but are not implemented, and SGLang's `bootstrap_*` fields."""
    for name, value in fields.items():
        if not (name in unsupported or name.startswith("bootstrap_")) or is_absent(value):
            continue
        values = unsupported.get(name, ())
        # Types are compared too, because in Python 0 equals False and 1 equals True.
        if not any(value == each and type(value) is type(each) for each in values):
            accepted = " or ".join(map(json.dumps, values))
            raise invalid(prefix + name, f"only {accepted} is supported" if accepted else "this field is not supported")


class ModelRequest(RequestModel):
    """A request body that may name a model. It rejects the fields in `unsupported`."""

    unsupported: ClassVar[UnsupportedFields] = {}
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        reject_unsupported(fields, cls.unsupported)
        return fields


def _describe_required(schema: dict[str, Any], model: type["TaggedModel"]) -> None:
    if model.requires:
        schema["description"] = " ".join(f"{tag} needs {' and '.join(names)}." for tag, names in model.requires.items())


class TaggedModel(RequestModel):
    """An object whose `type` decides which fields are required. A union of models would obscure an error's path."""

    model_config = ConfigDict(json_schema_extra=_describe_required)

    requires: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # field names by type
    type: str  # each subclass narrows this to a Literal

    @field_validator("type", mode="before")
    @classmethod
    def _check_type(cls, tag: Any) -> Any:
        if tag not in (tags := get_args(cls.model_fields["type"].annotation)):
            raise ValueError(f"{tag!r:.60} is not supported, only {', '.join(tags)}")
        return tag

    @model_validator(mode="after")
    def _check_required(self) -> Self:
        for name in self.requires.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"{name} is required where type is {self.type}")
        return self


class SchemaHolder(RequestModel):
    """An object that holds a schema. If it has none, unknown fields are rejected: one may be the misplaced schema."""

    schema_fields: ClassVar[tuple[str, ...]] = ("schema",)
    other_fields: ClassVar[tuple[str, ...]] = ("type", "name", "description", "strict")

    @model_validator(mode="before")
    @classmethod
    def _reject_misplaced(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("type") != "text":
            given = [name for name, value in fields.items() if not is_absent(value) and value is not False]
            unknown = [name for name in given if name not in cls.other_fields]
            if unknown and set(given).isdisjoint(cls.schema_fields):
                raise ValueError(f"{unknown[0]!r:.60} is not a field here. A schema goes in `{cls.schema_fields[0]}`")
        return fields
