"""Writes a model to Redis. Its parts go into a hash that expires, until the last step persists it and names it."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from baton.store.redis import REDIS_ERRORS, RedisServer
from baton.store.weights.checkpoint import Checkpoint, StoredTensor
from baton.store.weights.pushed import (
    INDEX,
    PART_BYTES,
    PUSH_VERSION,
    TIMEOUT_SECONDS,
    PushIndex,
    PushPointer,
    TensorFile,
    checksum,
    parts_key,
    pointer_key,
)
from baton.utils.errors import BatonError

ABANDONED_SECONDS = 600  # An unfinished push expires this long after its last part.
REPLACED_SECONDS = 3600  # The replaced push stays this long, for workers that are still loading it.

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
