"""JSON schemas made from a seed. Their values are short, so that even random weights finish most answers."""

import random

_NAMES = [
    "id",
    "name",
    "first name",
    "größe",
    "名前",
    'say "hi"',
    "a/b~c",
    "<|im_end|>",
    "$ref",
    "back\\slash",
    "😀",
    "",
]
_CONSTANTS = [None, True, 0, -1.5, "", "yes", "line\nbreak", "😀", [1, "a"], {"k": None}]
_PATTERNS = [r"^[a-f]{2,5}$", r"^\d{3}-\d{2}$", r"^(red|green)+!$", r"^[α-ω]{1,3}$"]  # noqa: RUF001


def random_schema(seed):
    rng = random.Random(seed)
    return _object(rng, 2) | {"$defs": {"leaf": _scalar(rng), "node": _NODE}}


_NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]}},
    "required": ["next"],
    "additionalProperties": False,
}


def _scalar(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": ["boolean", "null"]},
            {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 500)},
            {"type": "integer", "exclusiveMinimum": abs(low), "exclusiveMaximum": 99, "multipleOf": 7},
            {"type": "number", "minimum": low, "maximum": low + 0.5},
            {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 6)},
            {"type": "string", "pattern": rng.choice(_PATTERNS)},
            {"type": "string", "format": rng.choice(["uuid", "ipv4"])},
            {"enum": rng.sample(_CONSTANTS, 3)},
            {"const": rng.choice(_CONSTANTS)},
            {"allOf": [{"type": "integer", "minimum": low}, {"maximum": low + 9}]},
        ]
    )


def _object(rng, depth):
    names = rng.sample(_NAMES, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: _value(rng, depth - 1) for name in names},
        "required": names[: rng.randint(1, len(names))],
        "additionalProperties": False,
    }


def _value(rng, depth):
    kind = rng.choice(["scalar", "scalar", "object", "array", "tuple", "union", "ref"]) if depth >= 0 else "scalar"
    if kind == "object":
        return _object(rng, depth)
    if kind == "array":
        return {"type": "array", "items": _value(rng, depth - 1), "minItems": rng.randint(0, 2), "maxItems": 3}
    if kind == "tuple":
        return {"type": "array", "prefixItems": [_scalar(rng), _scalar(rng)], "items": False, "minItems": 2}
    if kind == "union":
        return {"anyOf": [_value(rng, depth - 1), _scalar(rng)]}
    if kind == "ref":
        return {"$ref": rng.choice(["#/$defs/leaf", "#/$defs/node"])}
    return _scalar(rng)
