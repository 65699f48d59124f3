"""The stored format of a model in Redis, with its reader and its writer.

A name points to one hash that holds every blob in parts. While it is written the hash expires, until the last step of
the push persists it and names it.
"""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from baton.store.redis import REDIS_ERRORS, RedisServer
from baton.store.weights.checkpoint import Checkpoint, StoredTensor, checkpoint_of
from baton.utils.errors import BatonError

PUSH_VERSION = 1
PART_BYTES = (1 << 20) - 1024  # fits Redis's smallest proto-max-bulk-len, and its allocator's 1 MiB size class
TIMEOUT_SECONDS = 60.0
ABANDONED_SECONDS = 600  # An unfinished push expires this long after its last part.
REPLACED_SECONDS = 3600  # The replaced push stays this long, for workers that are still loading it.
INDEX = "index"
_CHECKSUM_BYTES = 8
_PARTS_AT_ONCE = 4
_MAX_INDEX_BYTES = 1 << 30

# KEYS: the pointer, and the parts. ARGV: the pointer's value, the number of parts, and REPLACED_SECONDS.
_COMMIT = """
if redis.call('HLEN', KEYS[2]) ~= tonumber(ARGV[2]) then
  redis.call('UNLINK', KEYS[2])
  return 0
end
local readable, before = pcall(cjson.decode, redis.call('GET', KEYS[1]))
redis.call('SET', KEYS[1], ARGV[1])
redis.call('PERSIST', KEYS[2])
if readable and type(before) == 'table' and type(before.push) == 'string' then
  redis.call('EXPIRE', KEYS[1] .. ':' .. before.push, ARGV[3])
end
return 1
"""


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


class ModelPusher:
    def __init__(self, url: str) -> None:
        """It fails at once if Redis cannot be reached."""
        self._server, self._name = RedisServer.of_model(url, [url])
        self.place = f"{self._server}/{self._name}"
        self._client = self._server.connect(TIMEOUT_SECONDS)
        self._id = secrets.token_hex(8)
        self._key = parts_key(self._name, self._id)
        self._parts = 0
        with self._server.explained():
            self._client.ping()

    def run(self, checkpoint: Checkpoint, expect: Callable[[int], object], advance: Callable[[int], object]) -> None:
        """Push the checkpoint. `expect` gets the total bytes, and `advance` the bytes of each part that is done."""
        spans_in = cache(_tensor_spans)
        spans = {name: spans_in(Path(tensor.path))[tensor.name] for name, tensor in checkpoint.tensors.items()}
        expect(sum(map(len, spans.values())))
        with self._server.explained():
            try:
                blobs, sent = {}, set[str]()
                for name, tensor in checkpoint.tensors.items():
                    blobs[name] = self._send_tensor(tensor, spans[name], sent, advance)
                index = msgspec.json.encode(PushIndex(checkpoint.files, blobs, checkpoint.digests()))
                self._send(INDEX, (index[at : at + PART_BYTES] for at in range(0, len(index), PART_BYTES)))
            except BaseException:
                with suppress(*REDIS_ERRORS):
                    self._client.unlink(self._key)
                raise
            pointer = msgspec.json.encode(PushPointer(PUSH_VERSION, self._id, len(index), PART_BYTES))
            keys = pointer_key(self._name), self._key
            if not self._client.eval(_COMMIT, len(keys), *keys, pointer, self._parts, REPLACED_SECONDS):
                raise BatonError(f"{self._server} lost parts of the push before it was complete. Nothing was changed.")

    def _send_tensor(
        self, tensor: StoredTensor, span: range, sent: set[str], advance: Callable[[int], object]
    ) -> TensorFile:
        fields = {"tensor": {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [0, len(span)]}}
        text = json.dumps(fields).encode()
        text += b" " * (-len(text) % 8)
        header, digest = len(text).to_bytes(8, "little") + text, hashlib.sha256()
        for part in _parts(header, Path(tensor.path), span):
            digest.update(part)
        if (name := digest.hexdigest()) in sent:
            advance(len(span))
        else:
            sent.add(name)
            advance(-len(header))
            self._send(name, _parts(header, Path(tensor.path), span), advance)
        return TensorFile(name, tensor.dtype, tensor.shape, len(header), len(header) + len(span))

    def _send(self, blob: str, parts: Iterable[bytes], advance: Callable[[int], object] = lambda _: None) -> None:
        for number, part in enumerate(parts):
            field, both = f"{blob}/{number}", self._client.pipeline()
            both.hset(self._key, field, checksum(field, part) + part).expire(self._key, ABANDONED_SECONDS).execute()
            self._parts += 1
            advance(len(part))


def _tensor_spans(path: Path) -> dict[str, range]:
    """Where each tensor's bytes lie in a safetensors file, which has already been validated."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: range(data + start, data + end) for name, (start, end) in offsets.items()}


def _parts(header: bytes, path: Path, span: range) -> Iterator[bytes]:
    total = len(header) + len(span)
    try:
        with path.open("rb") as file:
            file.seek(span.start)
            for at in range(0, total, PART_BYTES):
                lead = b"" if at else header
                yield lead + file.read(min(PART_BYTES, total - at) - len(lead))
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
