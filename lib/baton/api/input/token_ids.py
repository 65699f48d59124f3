"""Token ids that a client has sent."""

from collections.abc import Collection

from baton.api.errors import invalid


def is_id_list(value: object) -> bool:
    """By type, since True would pass for 1. An empty list is none."""
    return isinstance(value, list) and set(map(type, value)) == {int}


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise invalid(param, f"token ids must be from 0 to {vocab_size - 1}")
