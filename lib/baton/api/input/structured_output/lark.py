"""Writes the texts of a model's format in llguidance's Lark, where a marker that is a token must be given by its id."""

import re

from baton.api.input.structured_output.constraints import literal
from baton.api.output.parsers.formats import ChatFormat

ANY = "/(?s:.*)/"


def to_lark(format: ChatFormat, text: str) -> str:
    pieces = re.split(f"({'|'.join(map(re.escape, format.tokens))})", text) if format.tokens else [text]
    return " ".join(f"<[{format.tokens[it]}]>" if it in format.tokens else literal(it) for it in pieces if it)


def up_to(name: str, format: ChatFormat, marker: str, before: str = "") -> str:
    """A rule that ends with the marker's first appearance."""
    return f"{name}{'' if marker in format.tokens else '[lazy]'}: {before} {to_lark(format, marker)}"


def without(text: str) -> str:
    """A terminal for any text that does not contain this one."""
    return f"~({ANY} {literal(text)} {ANY})"
