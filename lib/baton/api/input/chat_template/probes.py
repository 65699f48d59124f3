"""Finds the rewrites that a template needs, by rendering small conversations when the model loads."""

from collections.abc import Callable, Sequence

from baton.api.input.chat_template.messages import Message, ToolCall, ToolSchema
from baton.api.input.chat_template.rewrites import Rewrite
from baton.api.input.multimodal.attachments import Attachment

# Only a system prompt, and turns of the user and the assistant in alternation.
PLAIN_TURNS = (
    Rewrite.COMPLETE_TOOLS
    | Rewrite.NAMES_AS_TEXT
    | Rewrite.MERGE_ALL_SYSTEM
    | Rewrite.RESULTS_AS_USER
    | Rewrite.CALLS_AS_TEXT
    | Rewrite.MERGE_ADJACENT
    | Rewrite.USER_FIRST
    | Rewrite.FILL_EMPTY
)


def _tool(name: str, **fields: object) -> ToolSchema:
    return {"type": "function", "function": {"name": name, **fields}}


_TOOLS = [_tool("first"), _tool("second", parameters={"type": "object", "properties": {"a": {"type": "string"}}})]
_SYSTEM, _USER, _ASSISTANT = Message("system", ["Rule"]), Message("user", ["Ask"]), Message("assistant", ["Say"])
_CALLS = [ToolCall(f"call_{name}_with_a_long_id", name, {"a": "b"}) for name in ("first", "second")]
_ONE_CALL = Message("assistant", calls=_CALLS[:1])
_RESULT, _SECOND_RESULT = (Message("tool", ["Done"], call_id=call.id) for call in _CALLS)
_AS_TEXT = [Rewrite.CALLS_AS_TEXT, Rewrite.RESULTS_AS_USER, Rewrite.CALLS_AS_TEXT | Rewrite.RESULTS_AS_USER]
_CALL_FORMS = [
    ids | names | content | arguments
    for arguments in (Rewrite.NONE, Rewrite.ARGUMENTS_AS_TEXT)
    for content in (Rewrite.NONE, Rewrite.NULL_CONTENT)
    for names in (Rewrite.NONE, Rewrite.NAME_RESULTS)
    for ids in (Rewrite.NONE, Rewrite.SHORT_IDS)
]

# Each probe is a conversation and the rewrites that may fix it, smallest first. It runs with the earlier probes' fixes.
_PROBES: list[tuple[list[Message], list[Rewrite]]] = [
    ([_USER], [Rewrite.COMPLETE_TOOLS]),
    ([_USER._replace(name="Ann")], [Rewrite.NAMES_AS_TEXT]),
    ([_USER, _USER, _ASSISTANT, _ASSISTANT, _USER], [Rewrite.MERGE_ADJACENT]),
    ([_USER, Message("assistant"), Message("user")], [Rewrite.FILL_EMPTY]),
    ([_ASSISTANT, _USER], [Rewrite.USER_FIRST]),
    ([_SYSTEM, _USER, _ASSISTANT, _USER], [Rewrite.SYSTEM_AS_USER]),
    ([_SYSTEM, _SYSTEM, _USER], [Rewrite.MERGE_LEADING_SYSTEM]),
    ([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER], [Rewrite.MERGE_ALL_SYSTEM]),
    ([_USER, _ONE_CALL, _RESULT, _ASSISTANT, _USER], [*_CALL_FORMS, *_AS_TEXT]),
    ([_SYSTEM, _USER, _ONE_CALL, _RESULT], [Rewrite.SYSTEM_AS_USER]),
    ([_USER, _ONE_CALL._replace(calls=_CALLS), _RESULT, _SECOND_RESULT], [Rewrite.ONE_CALL_PER_MESSAGE, *_AS_TEXT]),
    (
        [_USER, _ONE_CALL._replace(parts=["Wait"]), _RESULT, _ASSISTANT, _USER],
        [Rewrite.TEXT_BEFORE_CALLS, Rewrite.TEXT_BEFORE_CALLS | Rewrite.USER_BEFORE_CALLS],
    ),
    ([_USER, _ONE_CALL, _RESULT, _USER], [Rewrite.ASSISTANT_AFTER_RESULTS]),
    ([_USER, _ONE_CALL._replace(calls=[_CALLS[0]._replace(arguments='{"a')]), _RESULT], [Rewrite.WRAP_ARGUMENTS]),
    ([_USER, _ASSISTANT, _RESULT], [Rewrite.STRAY_RESULTS_AS_USER]),
]
_MEDIA_PROBE = ([_USER, _ONE_CALL, _RESULT._replace(parts=[Attachment("image", "")])], [Rewrite.MEDIA_AFTER_RESULTS])

Renders = Callable[[Sequence[Message], Sequence[ToolSchema], Rewrite], bool]


def required_rewrites(renders: Renders, with_tools: bool, with_media: bool) -> Rewrite:
    """`renders` says whether the template shows all of a conversation after the given rewrites."""
    required, tools = Rewrite.NONE, _TOOLS if with_tools else []
    for messages, fixes in [*_PROBES, _MEDIA_PROBE] if with_media else _PROBES:
        plans = dict.fromkeys(required | fix for fix in (Rewrite.NONE, *fixes))
        required = next((plan for plan in plans if renders(messages, tools, plan)), required)
    return required


def prints_call_ids(render: Callable[[Sequence[Message]], str]) -> bool:
    """Whether the template prints ids, so that the model can pair tool results with their calls."""
    call = _CALLS[0]._replace(id="73011037a")
    return render([_USER, _ONE_CALL._replace(calls=[call]), _RESULT._replace(call_id=call.id)]).count("73011037a") > 1
