"""Reads the text files that a model card carries, such as config.json."""

import json
from collections.abc import Mapping
from typing import Any

from baton.utils.errors import BatonError

Files = Mapping[str, str]


def read_text(files: Files, name: str) -> str:
    return files[name].removeprefix("\ufeff")


def read_json(files: Files, name: str) -> dict[str, Any]:
    """A missing file reads as an empty object."""
    if name not in files:
        return {}
    try:
        content = json.loads(read_text(files, name))
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BatonError(f"{name} must hold a JSON object")
    return content
