"""What a client may hold an answer to, whichever dialect it speaks, and its grammar in llguidance's form."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from baton.api.errors import invalid
from baton.api.input.json_parsing import check_value
from baton.api.input.structured_output.checks import as_lark, check_size, fault_of
from baton.api.input.structured_output.schemas import simplified

Part = dict[str, Any]  # one of the grammars that llguidance takes together. The first may name the others.

# With no whitespace left to the model, it cannot loop on any, and fixed keys are forced whole.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOUNS = {"json": "schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


def json_part(schema: dict[str, Any], lenient: bool = False) -> Part:
    """If lenient, the keywords that cannot be enforced are skipped."""
    options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": simplified(schema) | {"x-guidance": options}}


def lark_part(text: str) -> Part:
    return {"lark_grammar": text}


def literal(text: str) -> str:
    """In Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def serialised(parts: list[Part], param: str) -> str:
    try:
        return json.dumps({"grammars": parts}, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except ValueError:
        raise invalid(param, "holds a number that is not finite") from None


def checked(parts: list[Part], param: str, what: str) -> str:
    grammar = serialised(parts, param)
    if fault := fault_of(grammar, param):
        raise invalid(param, f"{what} cannot be enforced: {fault}")
    return grammar


@dataclass(frozen=True)
class Constraint:
    """`value` is a schema or its JSON text, a regex, a list of strings, or a grammar in Lark or GBNF."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that it came from

    @classmethod
    def json_object(cls, param: str) -> "Constraint":
        return cls("json", {"type": "object"}, param)

    def grammar(self) -> str:
        """For a job. It blocks, unless it was asked for lately."""
        return checked([self.part()], self.param, f"this {_NOUNS[self.kind]}")

    def part(self) -> Part:
        if isinstance(self.value, str):
            check_size(self.value, self.param)
        match self.kind:
            case "json":
                return json_part(self._schema())
            case "regex":
                return lark_part(f"start: /{regex_to_lark(self.value, 'd')}/")  # in which \d is 0 to 9 alone
            case "choice":
                # As one terminal: a rule may have only so many alternatives.
                return lark_part(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, self.value))}")
            case "grammar":
                return lark_part(as_lark(self.value, self.param))

    def _schema(self) -> dict[str, Any]:
        schema = self.value
        if isinstance(schema, str):
            try:
                schema = json.loads(schema)
            except (ValueError, RecursionError) as error:
                raise invalid(self.param, f"is not valid JSON: {error}") from None
            check_value(schema, self.param)
        if not isinstance(schema, dict):
            raise invalid(self.param, "a schema must be a JSON object")
        return schema
