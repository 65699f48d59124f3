"""What a client may hold an answer to, whichever dialect it speaks."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Constraint:
    """`value` is a schema or its JSON text, a regex, a list of strings, or a grammar in Lark or GBNF."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str  # the field that it came from

    @classmethod
    def json_object(cls, param: str) -> "Constraint":
        return cls("json", {"type": "object"}, param)
