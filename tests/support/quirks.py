"""Chat templates that drop, reorder and refuse, put together from the faults that published ones have."""

# Each runs before the messages are printed, and may replace `shown`.
_BEFORE = {
    "no system": "{% if 'system' in roles %}{{ raise_exception('No system role') }}{% endif %}",
    "one system": "{% if 'system' in roles[1:] %}{{ raise_exception('System goes first') }}{% endif %}",
    "last system": "{% set shown = (shown | selectattr('role', 'eq', 'system') | list)[-1:]"
    " + shown | rejectattr('role', 'eq', 'system') | list %}",
    "first system": "{% set shown = shown[:1] + shown[1:] | rejectattr('role', 'eq', 'system') | list %}",
    "system only before a question": "{% if roles[-1] != 'user' %}"
    "{% set shown = shown | rejectattr('role', 'eq', 'system') | list %}{% endif %}",
    "alternates": "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns') }}{% endif %}{% endfor %}",
    "no tool role": "{% if 'tool' in roles %}{{ raise_exception('No tool role') }}{% endif %}",
    "drops results": "{% set shown = shown | rejectattr('role', 'eq', 'tool') | list %}",
    "results last": "{% set shown = shown | rejectattr('role', 'eq', 'tool') | list"
    " + shown | selectattr('role', 'eq', 'tool') | list %}",
    "one call": "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('One call') }}{% endfor %}",
    "short ids": "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
    "{{ raise_exception('Nine letters') }}{% endfor %}",
    "no empty text": "{% for m in messages if not m.content and not m.tool_calls %}"
    "{{ raise_exception('Empty') }}{% endfor %}",
}
# Each replaces one piece of the template below.
_INSTEAD = {
    "describes tools": (
        "{{ t | tojson }}",
        "{{ t.function.name + ': ' + t.function.description }} {{ t.function.parameters | tojson }}",
    ),
    "first is the user's": ("{{ m.role }}", "{{ 'user' if loop.first and m.role != 'system' else m.role }}"),
    "no text with calls": ("{% if m.content %}", "{% if m.content and not m.tool_calls %}"),
    "quotes results": ("{{ m.content }}", "{{ m.content | tojson if m.role == 'tool' else m.content | trim }}"),
    "drops calls": ("in calls %}", "in [] %}"),
    "first call": ("in calls %}", "in calls[:1] %}"),
    "calls backwards": ("in calls %}", "in calls | reverse %}"),
    "calls need null": ("m.tool_calls or []", "m.tool_calls if m.content is none else []"),
    "arguments are text": ("{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"),
    "arguments are objects": ("{{ c.function.arguments | tojson }}", "{{ dict(c.function.arguments.items()) }}"),
}
_SOUND = (
    "{% set roles = messages | map(attribute='role') | list %}{% set shown = messages %}BEFORE"
    "{% if tools %}<|im_start|>tools\n{% for t in tools %}{{ t | tojson }}{% endfor %}<|im_end|>{% endif %}"
    "{% for m in shown %}<|im_start|>{{ m.role }}\n{% if m.content %}{{ m.content }}{% endif %}"
    "{% set calls = m.tool_calls or [] %}{% for c in calls %}"
    '<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QUIRKS = [*_BEFORE, *_INSTEAD]


def template_with(*quirks):
    template = _SOUND.replace("BEFORE", "".join(_BEFORE.get(quirk, "") for quirk in quirks))
    for quirk in quirks:
        if quirk not in _BEFORE:
            template = template.replace(*_INSTEAD[quirk])
    return template
