"""Tunes Python's garbage collector so that it does not add to ITL, and returns freed memory to the system."""

import ctypes
import gc
from contextlib import suppress

# Allocations between two collections. Both exceed what a step allocates, so its objects die before a collection.
SERVER_GC_THRESHOLD = 20_000
ENGINE_GC_THRESHOLD = 200_000  # The engine allocates ten objects for each request in a step, and no cycles.


def tune_gc(objects: int) -> None:
    """Call this after start-up. It freezes the existing objects, so that a full collection skips imported modules."""
    gc.freeze()
    gc.set_threshold(objects)


def trim_heap() -> None:
    """Return the C heap's free memory to the operating system."""
    with suppress(AttributeError):  # Only glibc has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)
