"""Keeps Python's garbage collector from pausing streams."""

import gc

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # more than one step makes, so its objects die before they are ever examined


def collect_rarely() -> None:
    """Call it once a server has started. A full collection would otherwise walk every imported module."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
