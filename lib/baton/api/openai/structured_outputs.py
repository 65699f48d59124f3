"""The request fields for structured output: OpenAI's `response_format`, and vLLM's and SGLang's equivalents."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from baton.api.errors import invalid
from baton.api.input.fields import FAIL_FAST, SchemaHolder
from baton.api.input.sampling_options import RequestModel
from baton.api.input.structured_output.constraints import Constraint

Schema = dict[str, Any] | str
Choices = Annotated[list[str], FAIL_FAST]


class NamedSchema(SchemaHolder):
    other_fields = ("name", "description", "strict")

    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")


class ResponseFormat(RequestModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] = Field(default={"type": "object"}, alias="schema")  # llama.cpp's form, with json_object

    def constraints(self) -> Iterator[Constraint]:
        if self.type == "json_object":
            if self.json_schema:
                raise invalid("response_format", "json_schema needs the type json_schema")
            yield Constraint("json", self.definition, "response_format")
        elif self.type == "json_schema":
            if self.json_schema is None:
                raise invalid("response_format", "of this type needs json_schema.schema")
            yield Constraint("json", self.json_schema.definition, "response_format")


class StructuredOutputs(SchemaHolder):
    schema_fields = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
    other_fields = ()

    definition: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: None = None

    def constraints(self) -> Iterator[Constraint]:
        if self.json_object:
            yield Constraint("json", {"type": "object"}, "structured_outputs.json_object")
        yield Constraint("json", self.definition, "structured_outputs.json")
        yield Constraint("regex", self.regex, "structured_outputs.regex")
        yield Constraint("choice", self.choice, "structured_outputs.choice")
        yield Constraint("grammar", self.grammar, "structured_outputs.grammar")


class ConstraintFields(RequestModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None

    def constraint(self) -> Constraint | None:
        if self.model_fields_set.isdisjoint(_FIELD_NAMES):
            return None
        given = [each for each in self._constraints() if each.value is not None]
        if len(given) > 1:
            raise invalid(given[1].param, f"cannot be combined with {given[0].param}")
        return given[0] if given else None

    def _constraints(self) -> Iterator[Constraint]:
        for group in (self.response_format, self.structured_outputs):
            yield from group.constraints() if group else ()
        yield Constraint("choice", self.guided_choice, "guided_choice")
        yield from (Constraint("json", getattr(self, name), name) for name in ("guided_json", "json_schema"))
        yield from (Constraint("regex", getattr(self, name), name) for name in ("guided_regex", "regex"))
        yield from (Constraint("grammar", getattr(self, name), name) for name in ("guided_grammar", "ebnf", "grammar"))


_FIELD_NAMES = frozenset(ConstraintFields.model_fields)
