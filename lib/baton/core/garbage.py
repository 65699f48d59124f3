"""Keeps Python's garbage collector from pausing streams."""

import gc

# New objects between two collections. Each is more than a step makes, so those die before they are ever examined.
IN_A_SERVER = 20_000
IN_AN_ENGINE = 200_000  # it makes ten for each request in a step, and no cycles that could pile up meanwhile


def collect_rarely(objects: int) -> None:
    """Call it once a process has started. A full collection would otherwise walk every imported module."""
    gc.freeze()
    gc.set_threshold(objects)
