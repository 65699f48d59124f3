"""The stored format of a model in Redis, and its reader. A name points to one hash that holds every blob in parts."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from baton.store.redis import RedisServer
from baton.store.weights.checkpoint import Checkpoint, StoredTensor, checkpoint_of
from baton.utils.errors import BatonError

PUSH_VERSION = 1
PART_BYTES = (1 << 20) - 1024  # fits Redis's smallest proto-max-bulk-len, and its allocator's 1 MiB size class
TIMEOUT_SECONDS = 60.0
INDEX = "index"
_CHECKSUM_BYTES = 8
_PARTS_AT_ONCE = 4
_MAX_INDEX_BYTES = 1 << 30


class PushPointer(msgspec.Struct):
    """The value under a model's name. It identifies the latest complete push."""

    version: int
    push: str = ""
    index_bytes: int = 0
    part_bytes: int = 0


class TensorFile(msgspec.Struct):
    """A safetensors file of one tensor."""

    name: str  # the SHA-256 of the file, which equal tensors share
    dtype: str
    shape: tuple[int, ...]
    start: int  # the offset of the tensor's data in the file
    end: int


class PushIndex(msgspec.Struct):
    files: dict[str, str]
    tensors: dict[str, TensorFile]
    digests: list[str]  # of the files that were pushed, so that the fingerprint stays what it was


def pointer_key(name: str) -> str:
    return f"baton:model:{name}"


def parts_key(name: str, push: str) -> str:
    return f"baton:model:{name}:{push}"


def checksum(field: str, part: bytes | memoryview) -> bytes:
    return xxh3_64_digest(part, seed=xxh3_64_intdigest(field.encode()))


class PushedModel:
    def __init__(self, url: str, own_urls: Iterable[str] = ()) -> None:
        self._server, name = RedisServer.of_model(url, own_urls)
        self._place = f"{self._server}/{name}"
        self._client = self._server.connect(TIMEOUT_SECONDS)
        with self._server.explained():
            stored = self._client.get(pointer_key(name))
        if stored is None:
            raise BatonError(f"There is no model at {self._place}. `baton push` stores one.")
        self._pointer: PushPointer = self._decode(stored, PushPointer)
        if (version := self._pointer.version) != PUSH_VERSION:
            raise BatonError(f"{self._place} is in format {version}, and this release reads {PUSH_VERSION}")
        if self._pointer.part_bytes <= 0 or not 0 < self._pointer.index_bytes <= _MAX_INDEX_BYTES:
            raise self._damaged()
        self._parts = parts_key(name, self._pointer.push)

    def checkpoint(self, overrides: dict[str, Any] | None = None) -> Checkpoint:
        """No tensor is read until it is asked for."""
        index: PushIndex = self._decode(self.read(INDEX, 0, self._pointer.index_bytes), PushIndex)
        tensors = {
            name: StoredTensor(self._place, name, it.dtype, it.shape, partial(self._fetch, it), it.name)
            for name, it in index.tensors.items()
        }
        return checkpoint_of(self._place, index.files, tensors, overrides, lambda: index.digests)

    def read(self, blob: str, start: int, end: int) -> bytearray:
        """Read a byte range of a blob. Only the parts that it touches are fetched, a few at a time."""
        size, result = self._pointer.part_bytes, bytearray(end - start)
        numbers = range(start // size, -(-end // size))
        for first in range(0, len(numbers), _PARTS_AT_ONCE):
            fields = {number: f"{blob}/{number}" for number in numbers[first : first + _PARTS_AT_ONCE]}
            with self._server.explained():
                values = self._client.hmget(self._parts, list(fields.values()))
            for (number, field), value in zip(fields.items(), values, strict=True):
                part, at = memoryview(value or b"")[_CHECKSUM_BYTES:], number * size
                if not value or value[:_CHECKSUM_BYTES] != checksum(field, part) or len(part) < min(size, end - at):
                    raise self._damaged()
                wanted, to = part[max(0, start - at) : end - at], max(0, at - start)
                result[to : to + len(wanted)] = wanted
        return result

    def _fetch(self, blob: TensorFile, wanted: range | None = None) -> bytearray:
        start, end = (blob.start + wanted.start, blob.start + wanted.stop) if wanted else (blob.start, blob.end)
        return self.read(blob.name, start, end)

    def _decode(self, stored: bytes | bytearray, kind: type) -> Any:
        try:
            return msgspec.json.decode(stored, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise self._damaged() from None

    def _damaged(self) -> BatonError:
        return BatonError(f"The model at {self._place} is damaged, or was replaced long ago. Push it again.")
