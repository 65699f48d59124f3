"""The chat request fields for tools and reasoning."""

from typing import Annotated, Any, Literal

from pydantic import Field

from baton.api.input.fields import union_error
from baton.api.input.sampling_options import RequestModel
from baton.api.input.tools import MAX_TOOLS, Tool, ToolMode, Toolset


class FunctionDefinition(RequestModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(RequestModel):
    type: Literal["function"] = "function"
    function: FunctionDefinition

    def tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict)


FunctionTools = Annotated[list[FunctionTool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: FunctionTools = Field(default_factory=list)


class AllowedToolChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


_CHOICE_ERROR = union_error('must be "none", "auto", "required", a function by name, or allowed_tools')


class ToolFields(RequestModel):
    tools: FunctionTools = Field(default_factory=list)
    tool_choice: Annotated[ToolMode | FunctionTool | AllowedToolChoice, _CHOICE_ERROR] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: bool | None = None

    def toolset(self) -> Toolset:
        tools, choice = list(map(FunctionTool.tool, self.tools)), self.tool_choice
        if isinstance(choice, str):
            return Toolset(tools, choice, parallel=self.parallel_tool_calls)
        if isinstance(choice, FunctionTool):
            return Toolset(tools, "required", [choice.function.name], parallel=False)
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        return Toolset(tools, choice.allowed_tools.mode, allowed, self.parallel_tool_calls)
