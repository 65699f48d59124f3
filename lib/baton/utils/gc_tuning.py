"""Keeps Python's garbage collector from pausing streams."""

import gc

# New objects between two collections. Each is more than a step makes, so those die before they are ever examined.
SERVER_GC_THRESHOLD = 20_000
ENGINE_GC_THRESHOLD = 200_000  # it makes ten for each request in a step, and no cycles that could pile up meanwhile


def tune_gc(objects: int) -> None:
    """Call it once a process has started. A full collection would otherwise walk every imported module."""
    gc.freeze()
    gc.set_threshold(objects)
