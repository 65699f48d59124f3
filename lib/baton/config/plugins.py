"""Finds the logit processors that are installed as entry points. A request can name one, but cannot supply code."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points

ENTRY_POINT_GROUP = "baton.logit_processors"


@cache
def installed_processors() -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
