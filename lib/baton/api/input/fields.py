"""For the bodies of dialects that have more kinds of content, and more fields, than Baton serves."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import ConfigDict, Field, field_validator, model_validator

from baton.api.errors import invalid
from baton.api.input.sampling_options import RequestModel, SamplingOptions, is_absent

FAIL_FAST = Field(fail_fast=True)


def _describe_needs(schema: dict[str, Any], model: type["TaggedModel"]) -> None:
    if model.needs:
        schema["description"] = " ".join(f"{kind} needs {' and '.join(names)}." for kind, names in model.needs.items())


class TaggedModel(RequestModel):
    """An object whose `type` says which fields it needs. A union of models would blur the path of each fault."""

    model_config = ConfigDict(json_schema_extra=_describe_needs)

    needs: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    type: str  # each subclass lists its own

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_others(cls, kind: Any) -> Any:
        if kind not in (kinds := get_args(cls.model_fields["type"].annotation)):
            raise ValueError(f"{kind!r:.60} is not supported, only {', '.join(kinds)}")
        return kind

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        for name in self.needs.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"{name} is required where type is {self.type}")
        return self


class SchemaHolder(RequestModel):
    """While all its `places` are empty, an unknown field is not harmless: it may be the schema, misplaced."""

    places: ClassVar[tuple[str, ...]] = ("schema",)
    labels: ClassVar[tuple[str, ...]] = ("type", "name", "description", "strict")

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("type") != "text":
            given = [name for name, value in fields.items() if not is_absent(value) and value is not False]
            if set(given).isdisjoint(cls.places) and (strays := [name for name in given if name not in cls.labels]):
                raise ValueError(f"{strays[0]!r:.60} is not a field here. A schema goes in `{cls.places[0]}`")
        return fields


class SingleChoiceRequest(SamplingOptions):
    """`refused` has a reason for each field that may only be absent or false."""

    refused: ClassVar[Mapping[str, str]] = {}
    model: str | None = None
    stream: bool = False
    n: Literal[1] = 1
    enable_thinking: bool | None = None  # it wins over the protocol's own switch

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, reason in cls.refused.items():
            if not is_absent(value := fields.get(name)) and value is not False:
                raise invalid(name, reason)
        return fields


# Refusing by name the fields that would change an answer, and that Baton does not implement.

Harmless = Mapping[str, tuple[Any, ...]]  # such fields, each with the values that change nothing


def refuse_unsupported(fields: Mapping[str, Any], harmless: Harmless, prefix: str = "") -> None:
    """No client chooses a room either. A worker that is given rooms takes them out before this."""
    for name, value in fields.items():
        if is_absent(value) or not (name in harmless or name.startswith("bootstrap_")):
            continue
        values = harmless.get(name, ())
        # By type too: in Python, 0 equals False and 1 equals True.
        if not any(value == each and type(value) is type(each) for each in values):
            accepted = " or ".join(map(json.dumps, values))
            raise invalid(prefix + name, f"only {accepted} is supported" if accepted else "this field is not supported")
