"""The grammar of arguments that are written as XML. Whatever it allows, xml_arguments.py reads as valid arguments.

llguidance enforces a schema on JSON. That serves for every value but a string, which has no quotes here. So a string's
keywords become a regex, and it may neither contain its closing tag nor be read as a value that the schema forbids.

llguidance's lexer never goes back. So the scalars that need no schema are written as text, with the strings. Where a
value does need one, a string must part from it by the end of that value's first lexeme.
"""

import json
import re
from collections import deque
from typing import Any

from llguidance import regex_to_lark

from baton.api.input.structured_output.constraints import Subgrammar, json_part, literal
from baton.api.input.structured_output.lark import ANY, to_lark, without
from baton.api.input.structured_output.validation import charged
from baton.api.output.parsers.formats import ChatFormat
from baton.api.output.parsers.parameter_types import (
    FIRST_CHARACTERS,
    PYTHON_LITERALS,
    SECOND_CHARACTERS,
    ParameterType,
    alternatives,
    is_plain_scalar,
    resolve,
)
from baton.api.output.parsers.syntax import XmlSyntax
from baton.api.output.parsers.xml_arguments import KEY
from baton.protocol.job import MAX_GRAMMAR_CHARACTERS

_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_OBJECT_RULES = {"not", "enum", "minProperties", "maxProperties", "patternProperties", "if", "dependentRequired"}
_MAX_PARAMETERS = 1024
_INTEGER = r"-?(0|[1-9][0-9]{0,17})"
_NUMBER = rf"{_INTEGER}(\.[0-9]{{1,20}})?([eE][+-]?[0-9]{{1,2}})?"
_SCALARS = {"null": "null", "boolean": "true|false", "integer": _INTEGER, "number": _NUMBER}
_PYTHON_SCALARS = _SCALARS | {"null": "null|None", "boolean": "true|false|True|False"}
_ANY_NUMBERS = {"integer": "-?(0|[1-9][0-9]*)", "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+]?|.", re.DOTALL)  # an escape, a class or a character

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_DAYS, _HOURS = (f"([0-9]+{a}([0-9]+M([0-9]+{b})?)?|[0-9]+M([0-9]+{b})?|[0-9]+{b})" for a, b in ("YD", "HS"))
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET, _GROUP = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])", "[0-9a-fA-F]{1,4}"
_FEW_GROUPS = f"({_GROUP}(:{_GROUP}){{0,2}})?"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# Each allows the usual ways to write its format, and nothing invalid.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|{_DAYS}(T{_HOURS})?|T{_HOURS})",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::{_FEW_GROUPS}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}(#{_URI_PART})?",
}


class UnenforceableSchemaError(Exception):
    pass


def xml_part(format: ChatFormat, xml: XmlSyntax, schema: dict[str, Any], lenient: bool) -> Subgrammar:
    """Parameters come in the schema's order. If lenient, the keywords that cannot be enforced are skipped."""
    objects = [each for each in _alternatives(schema, schema) if each["type"] == "object"]
    if len(objects) != 1:
        raise UnenforceableSchemaError("they must be one object, and not a choice of several")
    (own,) = objects
    if not lenient and (keywords := own.keys() & _OBJECT_RULES):
        raise UnenforceableSchemaError(f"{min(keywords)} is not supported for the parameters as a whole")
    listed, required, others = own.get("properties", {}), own.get("required", []), own.get("additionalProperties", True)
    if not (isinstance(listed, dict) and isinstance(required, list) and all(isinstance(it, str) for it in required)):
        raise UnenforceableSchemaError("properties must be an object, and required a list of names")
    if len(listed) + len(required) > _MAX_PARAMETERS:
        raise UnenforceableSchemaError(f"properties and required have more than {_MAX_PARAMETERS} names together")
    writer, steps = _ValueWriter(format, xml, schema, lenient), []
    before, after = xml.key[0], xml.key[1] + xml.padding
    for name in dict.fromkeys([*listed, *required]):
        if not KEY.fullmatch(name) or name != name.strip():
            raise UnenforceableSchemaError(f"a parameter cannot be named {name!r:.100}")
        if value := writer.rule_for(listed.get(name, others)):
            steps.append(f"({to_lark(format, before + name + after)} {value}){'' if name in required else '?'}")
        elif name in required:
            raise UnenforceableSchemaError(f"no value can satisfy {name!r:.100}")
    if not steps and (value := writer.rule_for(others)):  # The tool leaves the names to the model.
        steps.append(f"({to_lark(format, before)} /[A-Za-z0-9_.-]{{1,64}}/ {to_lark(format, after)} {value})*")
    return {"lark_grammar": "\n".join([f"start: {' '.join(steps) or literal('')}", *writer.rules])}


def _alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    with charged("tools"):  # A short schema with references can take long to expand.
        found = alternatives(schema, root)
    if found is None:
        raise UnenforceableSchemaError("the schema is malformed, or has too many alternatives")
    return found


class _ValueWriter:
    """Collects a rule for each distinct schema. The rule matches a value and all that closes it."""

    def __init__(self, format: ChatFormat, xml: XmlSyntax, root: dict[str, Any], lenient: bool) -> None:
        self.rules: list[str] = []
        self._format, self._xml, self._root, self._lenient = format, xml, root, lenient
        self._names: dict[tuple[str, str], str] = {}
        self._scalars = _PYTHON_SCALARS if xml.python_literals else _SCALARS
        self._characters = 0  # of the values' regexes and schemas so far

    def rule_for(self, schema: Any) -> str | None:
        """The rule's name, or None if no value is allowed."""
        branches = _alternatives(schema, self._root)
        strings = [each for each in branches if each["type"] == "string"]
        plain = {each["type"] for each in branches if is_plain_scalar(each) and "enum" not in each}
        plain -= set() if strings else {"integer", "number"}
        allowed = ParameterType.of(branches)
        as_json = sorted((allowed.open_types & allowed.types) - plain)
        options = [f"({self._string(each)}{self._unlike(as_json, 'enum' in each)})" for each in strings]
        options += [f"/{self._scalars[name]}/" for name in sorted(plain)]
        options += map(literal, sorted(allowed.scalars))
        if self._xml.python_literals:
            options += [
                literal(word) for word, value in PYTHON_LITERALS.items() if json.dumps(value) in allowed.scalars
            ]
        text = " | ".join(options)
        self._count(text)
        key = text, self._json(schema, as_json, is_whole=not text) if as_json else ""
        if any(key) and key not in self._names:
            self._names[key] = self._add_rule(*key)
        return self._names.get(key)

    def _unlike(self, types: list[str], is_listed: bool) -> str:
        """Terms that keep a string apart from the JSON of those types. The parser knows a string that an enum lists."""
        xml, terms = self._xml, []
        rest = r"/[ \t\r\n]*/"
        if xml.value_end not in self._format.tokens:
            rest = f"({rest} | {literal((xml.padding + xml.value_end)[0])} {ANY})"
        for name in types:
            if (first := FIRST_CHARACTERS[name]) in SECOND_CHARACTERS:
                second = " | ".join(map(literal, SECOND_CHARACTERS[first]))
                terms.append(f"{literal(first)} ({second}) {ANY}")
            elif not is_listed:
                terms.append(f"/{(self._scalars | _ANY_NUMBERS)[name]}/ {rest}")
        return "".join(f" & ~({term})" for term in terms)

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise UnenforceableSchemaError(f"its grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")

    def _add_rule(self, text: str, json_schema: str) -> str:
        xml, name, options = self._xml, f"value{len(self._names)}", []
        closer = xml.padding + xml.value_end
        if text and xml.value_end in self._format.tokens:
            self.rules.append(f"{name.upper()}: {text}")
            options.append(f"{name.upper()} {to_lark(self._format, closer)}")
        elif text:  # One lexeme, because the closing tag is text that the value could also go on with.
            self.rules.append(f"{name.upper()}: (({text}) & {without(xml.value_end)}) {literal(closer)}")
            options.append(name.upper())
        if json_schema:
            self.rules.append(f"{name}_json: %json {json_schema}")
            options.append(f"{name}_json {to_lark(self._format, closer)}")
        self.rules.append(f"{name}: ({' | '.join(options)}) {to_lark(self._format, xml.after)}")
        return name

    def _json(self, schema: Any, types: list[str], is_whole: bool) -> str:
        """The value's schema as a document of its own, limited to those types."""
        document = schema if is_whole and isinstance(schema, dict) else {"allOf": [schema, {"type": types}]}
        references: dict[str, int] = {}
        definitions: dict[str, Any] = {}
        waiting = deque([document])

        def renamed(found: re.Match[str]) -> str:
            if (reference := json.loads(found[1])) not in references:
                references[reference] = len(references) + 1
                waiting.append(resolve(reference, self._root))
            return f'"$ref": "#/$defs/{references[reference]}"'

        while waiting:  # The document is definition 0, and what it refers to follows.
            text = _REFERENCE.sub(renamed, json.dumps(waiting.popleft(), ensure_ascii=False))
            self._count(text)
            definitions[str(len(definitions))] = json.loads(text)
        document = {"$ref": "#/$defs/0", "$defs": definitions} if references else document
        return json.dumps(json_part(document, self._lenient)["json_schema"], ensure_ascii=False)

    def _string(self, schema: dict[str, Any]) -> str:
        if not self._lenient and schema.keys() & {"not", "if"}:
            raise UnenforceableSchemaError("a string has keywords that overlap, or that no regex can express")
        low, high, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern", "")
        if not (isinstance(low, int) and (high == "" or isinstance(high, int)) and isinstance(pattern, str)):
            raise UnenforceableSchemaError("minLength and maxLength must be integers, and pattern a string")
        terms = [f"/(?s:.{{{low},{high}}})/"]
        if "enum" in schema:
            terms.append(f"({' | '.join(map(literal, schema['enum']))})")
        if pattern:
            terms.append(f"({_searching(pattern)})")
        if isinstance(name := schema.get("format"), str) and name in _FORMATS:
            terms.append(f"/{regex_to_lark(_FORMATS[name], '')}/")
        return " & ".join(terms)


def _searching(pattern: str) -> str:
    """Each alternative of a schema's pattern may match anywhere in the string, unless it has anchors."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    return " | ".join(map(_anchored, options))


def _anchored(pieces: list[str]) -> str:
    starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
    body = regex_to_lark("".join(pieces[starts : len(pieces) - ends]), "dw")
    return f"{'' if starts else ANY} /({body})/ {'' if ends else ANY}"
