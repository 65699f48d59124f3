"""Logit processors, installed as a package would install them."""

import sys
from pathlib import Path

from baton.config.plugins import ENTRY_POINT_GROUP, installed_processors


def count_up(logits, params, prompt, answer):
    logits[((prompt + answer)[-1] + params["step"]) % len(logits)] = float("inf")
    return logits


def raises(logits, params, prompt, answer):
    if len(answer) == 2:
        raise KeyError("no third token")
    return logits


def bans_all(logits, params, prompt, answer):
    kept = params or []
    logits[[token for token in range(len(logits)) if token not in kept]] = float("nan")
    return logits


def returns_nothing(logits, params, prompt, answer):
    pass


def install(folder, names=("count_up", "raises", "bans_all", "returns_nothing")):
    info = Path(folder) / "test_processors-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: test-processors\nVersion: 1\n")
    points = [f"{name} = {__name__}:{name}" for name in names]
    (info / "entry_points.txt").write_text("\n".join([f"[{ENTRY_POINT_GROUP}]", *points]))
    return folder


def activate(folder):
    sys.path.insert(0, str(folder))
    installed_processors.cache_clear()
