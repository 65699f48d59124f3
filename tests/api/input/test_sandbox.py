import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.api.input.chat_template.template import _Sandbox

MESSAGES = [{"role": "user", "items": 1, "_own": 2, "format": "{0.__class__}"}, {"role": "tool", "content": None}]


@pytest.mark.parametrize(
    "expression",
    [
        *["m.role", "m.content", "m.content is defined", "m.missing.further", "m._own", "m.format", "m.items() | list"],
        *["m.__class__.__name__", "m.pop('role')", "m.clear()", "m.get('role')", "m.role.format(m)"],
        *["loop.first", "loop.last", "loop.index", "loop.index0", "loop.length", "loop._iterable.pop()"],
    ],
)
def test_templates_read_and_are_denied_the_same_as_in_jinjas_sandbox(expression):
    def outcome(environment):
        template = environment.from_string("{% for m in messages %}{{ " + expression + " }}|{% endfor %}")
        try:
            return template.render(messages=MESSAGES)
        except Exception as error:
            return type(error), str(error)

    assert outcome(_Sandbox()) == outcome(ImmutableSandboxedEnvironment())
