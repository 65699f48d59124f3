"""The text files of a model card."""

import json
from collections.abc import Mapping
from typing import Any

from baton.utils.errors import BatonError

Files = Mapping[str, str]


def read_text(files: Files, name: str) -> str:
    return files[name].removeprefix("\ufeff")


def read_json(files: Files, name: str) -> dict[str, Any]:
    """An absent file reads as empty."""
    if name not in files:
        return {}
    try:
        content = json.loads(read_text(files, name))
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BatonError(f"{name} must hold a JSON object")
    return content
