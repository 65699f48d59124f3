"""Laying a user's pod template over ours."""

from typing import Any

# An item of these lists has one source, such as `value` or `valueFrom`, so ours must not linger beside theirs.
_ONE_SOURCE = {"env", "volumes"}


def merge(ours: Any, theirs: Any, field: str = "") -> Any:
    """Mappings merge by key, and lists of named items by name. Otherwise theirs wins, and a null removes ours."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        merged = ours | {key: merge(ours.get(key), value, key) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    # One volume may be mounted twice, but one path may not.
    key = "mountPath" if field == "volumeMounts" else "name"
    if not (_all_have(key, ours) and _all_have(key, theirs)):
        return theirs
    items = {item[key]: item for item in ours}
    for item in theirs:
        base = items.get(item[key], {})
        if field in _ONE_SOURCE:
            base = {name: value for name, value in base.items() if name in item}
        items[item[key]] = merge(base, item)
    return list(items.values())


def _all_have(key: str, items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and isinstance(item.get(key), str) for item in items)
