"""Puts the tools in the system message, for the families whose templates take no `tools`."""

import json
from collections.abc import Sequence

from baton.api.input.chat_template.messages import Message, ToolSchema, join_parts
from baton.api.output.parsers.syntax import ToolCallSyntax


def with_system_message(messages: Sequence[Message]) -> Sequence[Message]:
    return messages if messages[0].role == "system" else [Message("system"), *messages]


def tools_as_field(tools: Sequence[ToolSchema]) -> str:
    """Phi-4-mini's template prints the system message's `tools`, which is JSON text."""
    return json.dumps([tool["function"] for tool in tools], ensure_ascii=False)


def with_tools_as_text(
    messages: Sequence[Message], tools: Sequence[ToolSchema], syntax: ToolCallSyntax
) -> list[Message]:
    """DeepSeek leaves it to the caller to list the tools, in this layout, after the system prompt."""
    sections = ["## Tools\nThese tools are available:"]
    for function in (tool["function"] for tool in tools):
        parameters = json.dumps(function.get("parameters", {}), ensure_ascii=False)
        sections.append(
            f"### {function['name']}\nDescription: {function.get('description', '')}\n\nParameters: {parameters}"
        )
    example = syntax.write([("tool_name", {"parameter": "value"}), ("other_tool_name", {})])
    sections.append(f"Call one or more tools in exactly this format, with JSON that follows each schema:\n{example}")
    system, *rest = with_system_message(messages)
    return [system._replace(parts=join_parts([*system.parts, *sections])), *rest]
