"""Schemas are rewritten into the keywords that openai-harmony renders. test_harmony.py has the rendered text."""

import json

import pytest

from baton.api.input.chat_template.harmony_schemas import MAX_INLINED, MAX_INLINED_FOR_TOOL, renderable_tools
from tests.api.families import TOOLS
from tests.api.turns import CITY, tool

TEXT, NULLABLE = {"type": "string"}, {"nullable": True}


def rewritten(schema):
    (result,) = renderable_tools([tool("f", {"type": "object", "properties": {"a": schema}, "$defs": {"c": CITY}})])
    return result["function"]["parameters"]["properties"]["a"]


def test_a_plain_schema_stays_as_it_is():
    assert renderable_tools(TOOLS) == TOOLS


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"$ref": "#/$defs/c", "description": "D"}, CITY | {"description": "D"}),
        ({"allOf": [{"$ref": "#/$defs/c"}]}, CITY),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/$defs/c"}]}, CITY | NULLABLE),
        (CITY | {"type": ["object", "null"]}, CITY | NULLABLE),
        (CITY | {"anyOf": [{"required": ["city"]}]}, CITY),
        ({"type": ["string", "null"], "enum": ["a", None]}, TEXT | {"enum": ["a"]} | NULLABLE),
        ({"anyOf": [{"oneOf": [TEXT, CITY]}, {"const": 1}]}, {"oneOf": [TEXT, CITY, {"type": ["1"]}]}),
        ({"$ref": "#"}, {"type": ["object"]}),
        ({"$ref": "#/missing"}, {}),
        ({"$ref": 1, "anyOf": 1, "allOf": [1], "properties": [], "enum": {}}, {"enum": {}}),
    ],
)
def test_a_schema_is_rewritten(schema, expected):
    assert rewritten(schema) == expected


def test_references_that_multiply_are_inlined_up_to_a_bound():
    definitions = {str(it): {"properties": {key: {"$ref": f"#/$defs/{it + 1}"} for key in "abcd"}} for it in range(12)}
    tools = renderable_tools([tool("f", {"$ref": "#/$defs/0", "$defs": definitions})] * 20)
    sizes = [len(json.dumps(each)) for each in tools]
    assert MAX_INLINED_FOR_TOOL / 4 < sizes[0] < MAX_INLINED_FOR_TOOL and sum(sizes) < MAX_INLINED
