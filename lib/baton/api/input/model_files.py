"""Reads the text files that a model card carries, such as config.json."""

from collections.abc import Mapping
from typing import Any

from baton.utils.parsing import parse_json_object

Files = Mapping[str, str]


def read_text(files: Files, name: str) -> str:
    return files[name].removeprefix("\ufeff")


def read_json(files: Files, name: str) -> dict[str, Any]:
    """A missing file reads as an empty object."""
    return parse_json_object(read_text(files, name), name) if name in files else {}
