"""Tools in the Responses API. Chat templates know only functions, so every other kind is presented as a function."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from baton.api.input.fields import FAIL_FAST, TaggedModel
from baton.api.input.message_builder import paragraphs
from baton.api.input.tools import Tool, Toolset

_CUSTOM_TOOL_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def custom_tool_input(arguments: str) -> str:
    """A custom tool's input, taken from the possibly truncated arguments of the function that represents it."""
    try:
        parsed = from_json(arguments or "{}", allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get("input", "" if not parsed else None) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments


class CustomFormat(TaggedModel):
    requires = {"grammar": ("syntax", "definition")}  # noqa: RUF012

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _ToolFields(TaggedModel):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None

    def as_function(self, namespace: str | None = None, preface: str = "") -> Tool:
        name, description = full_name(namespace, self.name), paragraphs([preface, self.description])
        if self.type == "function":
            return Tool(name, description or None, self.parameters, bool(self.strict))
        if self.format and self.format.definition:
            description += f"\n\n`input` must match this {self.format.syntax} grammar:\n{self.format.definition}"
        return Tool(name, description.strip() or None, _CUSTOM_TOOL_SCHEMA)


class NamespacedTool(_ToolFields):
    type: Literal["function", "custom"]
    name: str


class ResponseTool(_ToolFields):
    """Web search is accepted because Codex always offers it. The model is not told about it, so never calls it."""

    requires = dict.fromkeys(["function", "custom", "namespace"], ("name",))

    type: Literal["function", "custom", "namespace", "web_search", "web_search_preview"]
    tools: Annotated[list[NamespacedTool], FAIL_FAST] = Field(default_factory=list)

    @property
    def is_supported(self) -> bool:
        return not self.type.startswith("web_search")

    def functions(self) -> list[Tool]:
        """A namespace's description is shown only once, with its first member."""
        if self.type != "namespace":
            return [self.as_function()] if self.is_supported else []
        return [each.as_function(self.name, "" if at else self.description) for at, each in enumerate(self.tools)]

    def for_response(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude=set() if self.type == "namespace" else {"tools"})


class NamedTool(TaggedModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class ResponseToolChoice(TaggedModel):
    requires = {"function": ("name",), "custom": ("name",), "allowed_tools": ("mode", "tools")}  # noqa: RUF012

    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST] = Field(default_factory=list)

    def toolset(self, tools: list[Tool], parallel: bool) -> Toolset:
        match self.type:
            case "function" | "custom":
                return Toolset(tools, "required", [full_name(self.namespace, self.name)], parallel=False)
            case "allowed_tools":
                allowed = [full_name(each.namespace, each.name) for each in self.tools]
                return Toolset(tools, self.mode, allowed, parallel)
        return Toolset(tools, self.type, parallel=parallel)

    def for_response(self) -> str | dict[str, Any]:
        return self.model_dump(exclude_unset=True) if self.type in self.requires else self.type


def callable_tools(tools: Sequence[ResponseTool]) -> Iterator[tuple[str | None, ResponseTool | NamespacedTool]]:
    """Yield each tool that the model can call, with its namespace."""
    for tool in tools:
        if tool.type == "namespace":
            yield from ((tool.name, member) for member in tool.tools)
        elif tool.is_supported:
            yield None, tool
