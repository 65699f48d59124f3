"""A WRITE's byte ranges as one array. A long prompt has over 100,000, too many to make a Python object for each."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from baton.transfer.copy_ranges import LayerCopy

Int64Array = NDArray[np.int64]

Descriptors = Int64Array
"""[3, ranges]: the source offsets, the target offsets and the lengths. Offsets are from the start of each pool."""


def descriptors_of(copies: Sequence[LayerCopy]) -> Descriptors:
    parts = []
    for copy in copies:
        ranges = np.frombuffer(copy.packed, np.int64).reshape(-1, 3).T
        ours, theirs = copy.source_layers, copy.target_layers
        layers = np.array([*ours, *theirs, *[0] * len(ours)], np.int64).reshape(3, -1, 1)
        parts.append(np.add(layers, ranges[:, None, :], order="C").reshape(3, -1))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def descriptors_from_bytes(content: bytes) -> Descriptors:
    """The reverse of `tobytes`."""
    return np.frombuffer(content, np.int64).reshape(3, -1)
