"""Reads the header of a safetensors file, here or on another machine."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from baton.utils.errors import BatonError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_LENGTH_BYTES = 8

ReadRange = Callable[[range], tuple[bytes, int | None]]
"""Returns those bytes of a file, or fewer at its end, and the file's size if it is known."""

_Size = Annotated[int, msgspec.Meta(ge=0)]


class TensorHeader(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[_Size, ...]
    data_offsets: tuple[_Size, _Size]


_entries, _entry = msgspec.json.Decoder(dict[str, msgspec.Raw]), msgspec.json.Decoder(TensorHeader)


def read_header(read: ReadRange, place: str) -> dict[str, TensorHeader]:
    """It asks for no byte of a tensor."""

    def refusal(reason: object) -> BatonError:
        return BatonError(f"{place} is cut off or is not a safetensors file: {reason}")

    start, size = read(range(_LENGTH_BYTES))
    length = int.from_bytes(start, "little")
    if len(start) < _LENGTH_BYTES or not 0 < length <= MAX_HEADER_BYTES:
        raise refusal(f"it starts with {start!r}")
    text, _ = read(range(_LENGTH_BYTES, _LENGTH_BYTES + length))
    try:
        tensors = {name: _entry.decode(raw) for name, raw in _entries.decode(text).items() if name != "__metadata__"}
    except (ValueError, RecursionError) as error:
        raise refusal(error) from None
    expected = _LENGTH_BYTES + length + max((each.data_offsets[1] for each in tensors.values()), default=0)
    if size not in (None, expected):
        raise refusal(f"it has {size} bytes, and its header calls for {expected}")
    return tensors
