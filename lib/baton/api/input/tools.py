"""A request's tools and tool choice, independent of the API that it uses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from baton.api.errors import invalid

MAX_TOOLS = 512
_NAME = re.compile(r"[\w.:/@-]{1,128}")
ToolMode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


class Toolset(Struct, frozen=True):
    """A choice of one named tool is `required`, with only that tool allowed and no parallel calls."""

    tools: Sequence[Tool] = ()
    choice: ToolMode = "auto"
    allowed: Sequence[str] | None = None  # the names that may be called, if not all
    parallel: bool = True

    def check(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise invalid("tools", f"may have at most {MAX_TOOLS} entries")
        names: set[str] = set()
        for tool in self.tools:
            if not _NAME.fullmatch(tool.name):
                raise invalid("tools", f"a name must be 1 to 128 letters, digits or _.:/@- and not {tool.name!r:.140}")
            if tool.name in names:
                raise invalid("tools", f"two are named {tool.name!r}")
            names.add(tool.name)
        if unknown := set(self.allowed or ()) - names:
            raise invalid("tool_choice", f"there is no tool named {min(unknown)!r:.140}")
        if self.choice == "required" and not self.callable:
            raise invalid("tool_choice", "requires a call, and there is no tool to call")

    @property
    def callable(self) -> list[Tool]:
        if self.choice == "none" or not self.tools:
            return []
        allowed = None if self.allowed is None else set(self.allowed)
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]

    @property
    def needs_grammar(self) -> bool:
        """Without a grammar the model writes freely, and its tool calls are only parsed."""
        if not (tools := self.callable):
            return False
        restricted = self.choice == "required" or len(tools) < len(self.tools)
        return restricted or any(tool.strict for tool in tools)
