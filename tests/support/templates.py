"""Short chat templates with a place for tools, one in each format that Baton reads."""

_CHATML = """\
{% if tools %}
<|im_start|>system
Call a function by writing its name and arguments as JSON between <tool_call> and </tool_call>. There are these:
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
THOUGHT{{ message.content }}
{%- for call in message.tool_calls %}
<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
OPENING{% endif %}"""
_THOUGHT = "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"

HERMES = _CHATML.replace("THOUGHT", "").replace("OPENING", "")
QWEN3 = _CHATML.replace("THOUGHT", _THOUGHT).replace(
    "OPENING", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
ALWAYS_THINKING = _CHATML.replace("THOUGHT", _THOUGHT).replace("OPENING", "<think>\n")
LLAMA3 = """\
{% if tools %}
<|im_start|>system
To call one of these, answer {"name": ..., "parameters": ...}: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ "ipython" if message.role == "tool" else message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}
{%- endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
