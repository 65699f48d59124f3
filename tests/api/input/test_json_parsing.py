import json
import random
from typing import Any

import pytest
from pydantic import BaseModel

from baton.api.input import json_parsing
from baton.api.input.json_parsing import MAX_DEPTH, parse, parse_small
from baton.utils.errors import RequestError

VALUES = [
    *["0", "-0", "-0.0", "1E2", "0.1", "5e-324", "1e-999", "1e999", "1.7976931348623157e308", "NaN", "-Infinity"],
    *[str(2**63), str(2**64), str(-(2**63) - 1), "9" * 400, "9" * 5000, "01", "1.", "+1", "true", "null", "[1,]"],
    *[r'"\ud83d"', r'"\ud83d\ude00"', r'"\ude00\ud83d"', r'"\u0000"', r'"\x"', '"\t"', '"é😀"', '"\ud83d"'],
    *['{"a": 1, "b": 2, "a": 3}', r'{"\ud83d": 1}', '"' + "[" * 99 + '"'],
    *["[" * depth + "]" * depth for depth in (MAX_DEPTH - 2, MAX_DEPTH - 1, MAX_DEPTH, 5000)],
]
BODIES = [f'{{"value": {each}}}'.encode(errors="surrogatepass") for each in VALUES]
BODIES += [b"", b"[]", b"{} x", b'{"value": "\xff"}', *('{"value": 1}'.encode(it) for it in ("utf-8-sig", "utf-16"))]


class Body(BaseModel):
    value: Any


def outcome(read, body):
    try:
        return repr(read(bytearray(body), Body))
    except RequestError as error:
        return error.code, error.message


def test_a_small_body_gets_the_same_value_or_error_as_a_large_one():
    draw = random.Random(0)
    numbers = [
        json.dumps({"value": draw.uniform(-1, 1) * 10 ** draw.randrange(-300, 300)}).encode() for _ in range(200)
    ]
    for body in BODIES + numbers:
        assert outcome(parse_small, body) == outcome(lambda *it: parse(*it)[0], body), body[:80]


def test_a_plain_small_body_is_parsed_once(monkeypatch):
    monkeypatch.setattr(json_parsing, "parse", lambda *_: pytest.fail("The slow parser ran"))
    assert parse_small(bytearray('{"value": ["é", 1.5]}'.encode()), Body).value == ["é", 1.5]
