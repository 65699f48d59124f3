"""The tools that a request offers, whichever dialect it speaks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class Toolset:
    """A named choice is `required`, with one tool allowed and no parallel calls."""

    tools: Sequence[Tool] = ()
    choice: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None  # the names that may be called, if not all
    parallel: bool = True
