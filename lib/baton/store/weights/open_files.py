"""Reads the bytes of stored tensors, on any number of threads. Each file is opened, and its header parsed, once."""

import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from baton.store.weights.checkpoint import StoredTensor
from baton.store.weights.headers import TensorHeader, read_header
from baton.utils.errors import BatonError


class _File(NamedTuple):
    descriptor: int
    version: tuple[int, int]
    first_byte: int  # of its tensors
    header: dict[str, TensorHeader]


class OpenFiles:
    """It holds a descriptor for each file that it has read. A `start` counts from the first byte of the tensor."""

    def __init__(self) -> None:
        self._files: dict[Path | str, _File] = {}
        self._descriptors: list[int] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._descriptors)

    def read_into(self, stored: StoredTensor, start: int, buffer: memoryview) -> None:
        """Fills `buffer`, without holding the GIL."""
        if stored.fetch:
            buffer[:] = stored.fetch(range(start, start + len(buffer)))
            return
        with _explained(stored.path):
            descriptor, offset = self._locate(stored, start, len(buffer))
            while buffer:
                if not (count := os.preadv(descriptor, [buffer], offset)):
                    raise _changed(stored.path)
                buffer, offset = buffer[count:], offset + count

    def map(self, stored: StoredTensor, start: int, size: int) -> memoryview:
        """A private mapping, which is freed with the view. One of the whole file would keep all of it resident."""
        with _explained(stored.path):
            descriptor, offset = self._locate(stored, start, size)
            before = offset % mmap.ALLOCATIONGRANULARITY
            try:
                mapping = mmap.mmap(descriptor, before + size, access=mmap.ACCESS_COPY, offset=offset - before)
            except ValueError:  # The file has become shorter.
                raise _changed(stored.path) from None
        return memoryview(mapping)[before:]

    def require_unchanged(self) -> None:
        for path, file in self._files.items():
            with _explained(path):
                if _version(file.descriptor) != file.version:
                    raise _changed(path)

    def close(self) -> None:
        self._files.clear()
        _close_all(self._descriptors)

    def _locate(self, stored: StoredTensor, start: int, size: int) -> tuple[int, int]:
        with self._lock:
            if not (file := self._files.get(stored.path)):
                file = self._files[stored.path] = self._open(stored.path)
        entry = file.header.get(stored.name)
        if not entry or entry.dtype != stored.dtype or entry.data_offsets[0] + start + size > entry.data_offsets[1]:
            raise _changed(stored.path)
        return file.descriptor, file.first_byte + entry.data_offsets[0] + start

    def _open(self, path: Path | str) -> _File:
        self._descriptors.append(descriptor := os.open(path, os.O_RDONLY))
        version = size, _ = _version(descriptor)
        header = read_header(lambda span: (os.pread(descriptor, len(span), span.start), size), str(path))
        data_bytes = max((each.data_offsets[1] for each in header.values()), default=0)
        return _File(descriptor, version, size - data_bytes, header)


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _changed(path: Path | str) -> BatonError:
    return BatonError(f"{path} was written to while its weights were being read")


@contextmanager
def _explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
