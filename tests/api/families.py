"""One model of each family that has a format of its own: its markers, a turn as it writes it, and a chat template.

The templates here are short stand-ins with the habits of the families' own. To test with those instead, put each in a
folder as FAMILY.jinja, and name the folder in FAMILY_TEMPLATES.
"""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

from tests.api.turns import byte_model, tool

ROOT = Path(__file__).parents[2]
TRIP = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}, "via": {"type": "array"}},
    "required": ["city"],
}
TOOLS = [tool("trip", TRIP, description="Plans a trip"), tool("time")]
ARGUMENTS = {"city": '5 "é"\n🦩', "days": 5, "via": ["a", {"b": None}]}
CALLS = [("trip", ARGUMENTS), ("time", {})]
_CITY, _VIA, _JSON = ARGUMENTS["city"], json.dumps(ARGUMENTS["via"]), json.dumps(ARGUMENTS, ensure_ascii=False)
_LIST = f'[{{"name": "trip", "arguments": {_JSON}}}, {{"name": "time", "arguments": {{}}}}]'


@dataclass(frozen=True)
class Family:
    parser: str
    template: str
    calls: str  # CALLS, as the model writes them
    markers: str = ""  # its tokens, beside <think> and </think>
    thought: str = ""  # how an output begins that reasons "Hm"
    marking: str = "added"


def _template(call, calls="CALLS", thought="", opening="", tools="{{ tools | tojson }}", result="{{ m.content }}"):
    """`call` writes the call `c` of the function `f`, and `calls` is what goes around them all."""
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    source = (
        f"{{% if tools %}}<|im_start|>system\n{tools}<|im_end|>{{% endif %}}" * bool(tools)
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + f"{{% if m.reasoning_content %}}{thought}{{% endif %}}" * bool(thought)
        + f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{calls.replace('CALLS', each)}{{% endif %}}" * bool(call)
        + f"<|im_end|>{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # Jinja would trim some.


def _pairs(pair):
    value = "{{ v if v is string else v | tojson }}"
    return (
        "{% for k, v in f.arguments.items() %}"
        + pair.replace("KEY", "{{ k }}").replace("VALUE", value)
        + "{% endfor %}"
    )


def _unless_last(text):
    return "{% if not loop.last %}" + text + "{% endif %}"


def _deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


_THOUGHT, _TIGHT_THOUGHT = (
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n",
    "<think>{{ m.reasoning_content }}</think>",
)
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}' + _unless_last(", ")
_NEEDS_ID = "{% if c.id | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}"
_TAGS = "<tool_call> </tool_call>"

_QWEN_CALL = "<tool_call>\n<function={{ f.name }}>\n" + _pairs("<parameter=KEY>\nVALUE\n</parameter>\n")
_QWEN_CALL += "</function>\n</tool_call>" + _unless_last("\n")
_QWEN = (
    f"<tool_call>\n<function=trip>\n<parameter=city>\n{_CITY}\n</parameter>\n<parameter=days>\n5\n</parameter>\n"
    f"<parameter=via>\n{_VIA}\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=time>\n</function>\n</tool_call>"
)
_QWEN_THINKS = _template(_QWEN_CALL, thought=_THOUGHT, opening="<think>\n")

_GLM_TAGS = f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>"
_GLM_CALL = (
    "\n<tool_call>{{ f.name }}\n" + _pairs("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n") + "</tool_call>"
)
_GLM = (
    "<tool_call>trip~<arg_key>city</arg_key>~<arg_value>CITY</arg_value>~<arg_key>days</arg_key>~<arg_value>5</arg_value>~"
    f"<arg_key>via</arg_key>~<arg_value>{_VIA}</arg_value>~</tool_call>~<tool_call>time~</tool_call>"
).replace("CITY", _CITY)

_DEEPSEEK_TAGS = _deepseek("<|tool_calls_begin|> <|tool_calls_end|> <|tool_call_begin|> <|tool_call_end|> <|tool_sep|>")
_OPEN, _CLOSE, _BEGIN, _END, _SEP = _DEEPSEEK_TAGS.split()
_AS_TEXT = "{{ '' + f.arguments }}"  # which fails unless they are text
_KIMI_TAGS = "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>"
_MISTRAL_TAGS = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"
_MISTRAL = f"[TOOL_CALLS]trip[ARGS]{_JSON}[TOOL_CALLS]time[ARGS]{{}}"
_THINKING_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
)
_HARMONY = """\
{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{% for m in messages %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>
{%- else %}
<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}<|end|>
{%- endif %}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}"""

FAMILIES = {
    "qwen3-coder": Family("qwen3_coder", _template(_QWEN_CALL), _QWEN, _TAGS),
    "qwen3.5": Family("qwen3_coder", _QWEN_THINKS, _QWEN, _TAGS, "Hm\n</think>\n\n"),
    "nemotron-3": Family("qwen3_coder", _QWEN_THINKS, _QWEN, _TAGS, "Hm\n</think>\n"),
    "glm-4.6": Family(
        "glm45",
        _template(_GLM_CALL, thought=f"\n{_TIGHT_THOUGHT}"),
        _GLM.replace("~", "\n"),
        _GLM_TAGS,
        "\n<think>Hm</think>\n",
    ),
    "glm-4.7": Family(
        "glm47",
        _template(_GLM_CALL.replace("\n", ""), thought=_TIGHT_THOUGHT, opening="<think>"),
        _GLM.replace("~", ""),
        _GLM_TAGS,
        "Hm</think>",
    ),
    "minimax-m2": Family(
        "minimax_m2",
        _template(
            '<invoke name="{{ f.name }}">\n' + _pairs('<parameter name="KEY">VALUE</parameter>\n') + "</invoke>\n",
            "<minimax:tool_call>\nCALLS</minimax:tool_call>",
            _THOUGHT,
            "<think>\n",
        ),
        f'<minimax:tool_call>\n<invoke name="trip">\n<parameter name="city">{_CITY}</parameter>\n'
        f'<parameter name="days">5</parameter>\n<parameter name="via">{_VIA}</parameter>\n</invoke>\n'
        '<invoke name="time">\n</invoke>\n</minimax:tool_call>',
        "<minimax:tool_call> </minimax:tool_call>",
        "Hm\n</think>\n\n",
    ),
    "deepseek-r1": Family(
        "deepseek_v3",
        _template(
            f"{_BEGIN}function{_SEP}{{{{ f.name }}}}\n```json\n{_AS_TEXT}\n```{_END}" + _unless_last("\n"),
            f"{_OPEN}CALLS{_CLOSE}",
            opening="{# The model opens <think> itself. #}",
            tools="",
        ),
        f"{_OPEN}{_BEGIN}function{_SEP}trip\n```json\n{_JSON}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}time\n```json\n{{}}\n```{_END}{_CLOSE}",
        _DEEPSEEK_TAGS,
        "<think>\nHm\n</think>\n\n",
    ),
    "deepseek-v3.1": Family(
        "deepseek_v31",
        _template(
            f"{_BEGIN}{{{{ f.name }}}}{_SEP}{_AS_TEXT}{_END}",
            f"{_OPEN}CALLS{_CLOSE}",
            opening="{{ '<think>' if thinking else '</think>' }}",
            tools="",
        ),
        f"{_OPEN}{_BEGIN}trip{_SEP}{_JSON}{_END}{_BEGIN}time{_SEP}{{}}{_END}{_CLOSE}",
        _DEEPSEEK_TAGS,
        "Hm</think>",
    ),
    "kimi-k2": Family(
        "kimi_k2",
        _template(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
            "<|tool_calls_section_begin|>CALLS<|tool_calls_section_end|>",
            _TIGHT_THOUGHT,
            result="## Return of {{ m.tool_call_id }}\n{{ m.content }}",
        ),
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.trip:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.time:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        f"{_KIMI_TAGS} <|tool_call_argument_begin|>",
        "<think>Hm</think>",
    ),
    "mistral-nemo": Family(
        "mistral",
        _template(_NEEDS_ID + _OBJECT.replace("}}}", '}}, "id": "{{ c.id }}"}'), "[TOOL_@][CALLS]").replace(
            "@", "CALLS"
        ),
        f"[TOOL_CALLS]{_LIST}",
        "[TOOL_CALLS]",
        marking="special",
    ),
    "mistral-small-3.2": Family(
        "mistral",
        _template(_NEEDS_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        _MISTRAL,
        "[TOOL_CALLS] [ARGS] [CALL_ID]",
        marking="special",
    ),
    "ministral-3": Family(
        "mistral",
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}").replace(
            "{{ m.content }}", _THINKING_PARTS
        ),
        _MISTRAL,
        _MISTRAL_TAGS,
        "[THINK]Hm[/THINK]",
        "special",
    ),
    "nemotron-nano-2": Family(
        "nemotron_json",
        _template(_OBJECT, "<TOOLCALL>[CALLS]</TOOLCALL>", opening="<think>\n"),
        f"<TOOLCALL>{_LIST}</TOOLCALL>",
        thought="Hm\n</think>\n\n",
    ),
    "granite-3": Family(
        "granite",
        _template("", tools="Write <|tool_call|> and a JSON list: {{ tools | tojson }}"),
        f"<|tool_call|>{_LIST}",
        "<|tool_call|>",
        marking="special",
    ),
    "phi-4-mini": Family(
        "phi4_mini_json",
        _template("", tools="").replace(
            "<|im_end|>", "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|im_end|>"
        ),
        f"<|tool_call|>{_LIST}<|/tool_call|>",
        "<|tool_call|> <|/tool_call|>",
    ),
    "xlam": Family(
        "xlam", _template(_OBJECT, "[CALLS]", tools='[{"name": "tool_call_name"}] {{ tools | tojson }}'), _LIST
    ),
    "smollm2": Family(
        "smollm2", (ROOT / "examples/smollm2-tools.jinja").read_text(), f"<tool_call>{_LIST}</tool_call>"
    ),
    "gpt-oss": Family(
        "openai",
        _HARMONY,
        f" to=functions.trip<|channel|>commentary json<|message|>{_JSON}",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        "special",
    ),
}


def calls_of(name):
    """Harmony has one call in a turn."""
    return CALLS[:1] if name == "gpt-oss" else CALLS


def answer(name, text):
    """How the model writes content after its reasoning."""
    return f"<|channel|>final<|message|>{text}" if name == "gpt-oss" else text


def turn(name, text=""):
    """The family's whole turn: its reasoning if it has any, the text, and the calls."""
    family = FAMILIES[name]
    if text and name == "gpt-oss":
        text = f"<|channel|>commentary<|message|>{text}<|end|><|start|>assistant"
    return family.thought + text + family.calls


@functools.cache
def family_model(name, marking=None, parser="auto"):
    """`marking` is whether the markers are text, added tokens or special tokens. By default they are the family's."""
    family, folder = FAMILIES[name], os.environ.get("FAMILY_TEMPLATES")
    template = path.read_text() if folder and (path := Path(folder, f"{name}.jinja")).exists() else family.template
    markers = tuple(family.markers.split() + ["<think>", "</think>"] * ("think>" in family.thought))
    return byte_model(template, marking or family.marking, parser, markers)
