"""Stores KV chunks as files. A worker locks one folder, and the next worker of its role inherits that folder."""

import fcntl
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from baton.store.kv.chunks import CHUNK_VERSION, ChunkKey, StoreError
from baton.utils.errors import BatonError

MAX_FILES = 1 << 20  # bounds the in-memory index
MAX_FOLDERS = 256  # of one role
_FILE_NAME = re.compile(r"([0-9a-f]{32})-(0|[1-9][0-9]{0,5})")
_TEMPORARY = "draft"


class DiskBackend:
    """One thread at a time may `put`. The lock is never held during I/O, so a disk that hangs blocks no `find`."""

    def __init__(self, root: Path, role: str, limit: int, changed: Callable[[bytes], None]) -> None:
        """`changed` is called with the block hash of each chunk that may have been stored or evicted."""
        self.limit = limit
        self.size = 0
        self._changed = changed
        self._lock = threading.Lock()
        self._sizes: OrderedDict[ChunkKey, int] = OrderedDict()
        try:
            self._folder = _lock_folder(root / f"v{CHUNK_VERSION}", role)
            (self._folder / _TEMPORARY).unlink(missing_ok=True)
            files = [(each.stat(), _FILE_NAME.fullmatch(each.name)) for each in self._folder.iterdir()]
        except OSError as error:
            raise BatonError(f"Cannot keep KV on disk in {root}: {error.strerror}. Set BATON_KV_DISK_PATH.") from None
        for status, name in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if name:
                self._index(ChunkKey(bytes.fromhex(name[1]), int(name[2])), status.st_size)
        self._shrink_to(limit)

    def has(self, key: ChunkKey) -> bool:
        return key in self._sizes

    def find(self, keys: Sequence[ChunkKey]) -> list[bool]:
        with self._lock:
            for key in filter(self.has, reversed(keys)):
                self._sizes.move_to_end(key)
            return list(map(self.has, keys))

    def put(self, key: ChunkKey, value: bytes) -> None:
        self.discard([key] if self.has(key) else [])
        self._shrink_to(self.limit - len(value))
        temporary = self._folder / _TEMPORARY
        try:  # No fsync is needed, since a file that a power cut damages fails its checksum.
            temporary.write_bytes(value)
            temporary.replace(self._folder / str(key))
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            self._shrink_to(self.size - len(value))  # Evict, so that a full disk still takes new chunks.
            raise StoreError(f"Cannot write in {self._folder}: {error.strerror}") from None
        self._index(key, len(value))

    def read(self, keys: Sequence[ChunkKey], start: int, length: int) -> list[bytes]:
        def read_one(key: ChunkKey) -> bytes:
            with suppress(OSError), open(os.path.join(self._folder, str(key)), "rb", buffering=0) as file:
                return os.pread(file.fileno(), length, start)
            return b""

        return list(map(read_one, keys))

    def discard(self, keys: Sequence[ChunkKey]) -> None:
        for key in keys:
            with self._lock:
                self.size -= self._sizes.pop(key, 0)
            self._changed(key.block_hash)
            with suppress(OSError):
                (self._folder / str(key)).unlink()

    def _index(self, key: ChunkKey, size: int) -> None:
        with self._lock:
            self.size += size - self._sizes.pop(key, 0)
            self._sizes[key] = size
        self._changed(key.block_hash)

    def _shrink_to(self, size: int) -> None:
        while True:
            with self._lock:
                if not self._sizes or (self.size <= size and len(self._sizes) < MAX_FILES):
                    return
                oldest = next(iter(self._sizes))
            self.discard([oldest])


def _lock_folder(root: Path, role: str) -> Path:
    """Lock the first free folder of this role. The kernel releases the lock however this process ends."""
    for number in range(MAX_FOLDERS):
        folder = root / f"{role}-{number}"
        folder.mkdir(mode=0o770, parents=True, exist_ok=True)  # KV can reveal its prompt.
        lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o660)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return folder
        except BlockingIOError:
            os.close(lock)
    raise BatonError(f"{MAX_FOLDERS} {role} workers already keep KV in {root}")
