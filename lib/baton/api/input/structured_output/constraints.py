"""A request's structured-output constraint, independent of the API that it uses, and its llguidance grammar."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import regex_to_lark

from baton.api.errors import invalid
from baton.api.input.json_parsing import check_value
from baton.api.input.structured_output.validation import as_lark, build_grammar, check_size

Subgrammar = dict[str, Any]  # llguidance takes a list of these, and the first may refer to the others by name

# The model chooses no whitespace, so it cannot loop on whitespace, and fixed keys are forced in one jump.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOUNS = {"json": "schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LARGEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a float, and then as a 64-bit integer
_SUBSCHEMA_KEYS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAP_KEYS = {"properties", "patternProperties", "$defs", "definitions"}


def json_part(schema: dict[str, Any], lenient: bool = False) -> Subgrammar:
    """If lenient, the keywords that cannot be enforced are skipped."""
    options = _JSON_LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return {"json_schema": _simplify(schema) | {"x-guidance": options}}


def literal(text: str) -> str:
    """The text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


@dataclass(frozen=True)
class Constraint:
    """`value` is a schema or its JSON text, a regex, a list of strings, or a grammar in Lark or GBNF."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the request field that it came from

    def grammar(self) -> str:
        """The validated grammar for a job. It blocks, unless the result is cached."""
        return build_grammar([self.part()], self.param, f"this {_NOUNS[self.kind]}")

    def part(self) -> Subgrammar:
        if isinstance(self.value, str):
            check_size(self.value, self.param)
        match self.kind:
            case "json":
                return json_part(self._schema())
            case "regex":
                return {"lark_grammar": f"start: /{regex_to_lark(self.value, 'd')}/"}  # "d" limits \d to 0-9
            case "choice":
                # As one terminal: a rule may have only so many alternatives.
                return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, self.value))}"}
            case "grammar":
                return {"lark_grammar": as_lark(self.value, self.param)}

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


def _simplify(schema: dict[str, Any]) -> dict[str, Any]:
    """Drop keywords from pydantic and zod that llguidance needlessly rejects. The result is never looser."""
    return {key: _simplify_value(key, value) for key, value in schema.items() if not _has_no_effect(key, value)}


def _has_no_effect(keyword: str, value: Any) -> bool:
    if keyword == "format":  # any other is only an annotation
        return value not in _FORMATS
    if keyword == "propertyNames":
        return value in (True, {}, {"type": "string"})
    return keyword == "uniqueItems" and value is False


def _simplify_value(keyword: str, value: Any) -> Any:
    if keyword in _SUBSCHEMA_KEYS:
        return list(map(_simplify_subschema, value)) if isinstance(value, list) else _simplify_subschema(value)
    if keyword in _SCHEMA_MAP_KEYS and isinstance(value, dict):
        return {name: _simplify_subschema(each) for name, each in value.items()}
    if keyword in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
        return max(value, -_LARGEST_BOUND)
    if keyword in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
        return min(value, _LARGEST_BOUND)
    return value


def _simplify_subschema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return False if schema.get("not") in (True, {}) else _simplify(schema)
