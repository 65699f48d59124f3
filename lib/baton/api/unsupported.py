"""Refusing by name the fields that would change an answer, and that Baton does not implement."""

import json
from collections.abc import Mapping
from typing import Any

from baton.api.errors import invalid
from baton.api.options import is_absent

Harmless = Mapping[str, tuple[Any, ...]]  # such fields, each with the values that change nothing


def refuse_unsupported(fields: Mapping[str, Any], harmless: Harmless, prefix: str = "") -> None:
    """No client chooses a room either. A worker that is given rooms takes them out before this."""
    for name, value in fields.items():
        if is_absent(value) or not (name in harmless or name.startswith("bootstrap_")):
            continue
        values = harmless.get(name, ())
        # By type too: in Python, 0 equals False and 1 equals True.
        if not any(value == each and type(value) is type(each) for each in values):
            accepted = " or ".join(map(json.dumps, values))
            raise invalid(prefix + name, f"only {accepted} is supported" if accepted else "this field is not supported")
