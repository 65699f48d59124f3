"""The folder in which the workers of one `baton up` find each other's packed weights.

It holds no weight. Each block of weights is a memfd, and each process that maps one keeps a link to its own descriptor
at `<pid>/<digest>.<descriptor>`. So the kernel frees a block with the last process that uses it, however that ends.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.utils.memfds import descriptor_path

WEIGHT_FOLDER_VARIABLE = "_BATON_WEIGHT_FOLDER"
WEIGHT_SHARERS_VARIABLE = "_BATON_WEIGHT_SHARERS"  # how many workers should have this one's weights, with itself

FILE_NAME = "baton-weights"
_LOCK_SECONDS = 10.0
_POLL_SECONDS = 0.002


def weight_sharers() -> int:
    return int(os.environ.get(WEIGHT_SHARERS_VARIABLE, 1))


class WeightFolder:
    def __init__(self, path: Path) -> None:
        self._path, self._lock_seconds = path, _LOCK_SECONDS

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps two workers from both adding one block. It only saves memory, so a frozen holder is waited out."""
        folder = os.open(self._path, os.O_RDONLY)
        try:
            deadline = time.monotonic() + self._lock_seconds
            while not _try_lock(folder):
                if time.monotonic() >= deadline:
                    self._lock_seconds = 0
                    break
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            os.close(folder)

    def find(self, digest: int) -> Iterator[int]:
        """Descriptors of the finished blocks with this digest. Each is closed when the next is asked for."""
        for link in self._path.glob(f"*/{digest:016x}.*"):
            if (descriptor := _open_block(link)) is not None:
                try:
                    yield descriptor
                finally:
                    os.close(descriptor)

    def add(self, digest: int, descriptor: int) -> None:
        (own := self._path / str(os.getpid())).mkdir(exist_ok=True)
        with suppress(FileExistsError):  # It is from an earlier load, and has the same target.
            (own / f"{digest:016x}.{descriptor}").symlink_to(descriptor_path(descriptor))

    def remove_stale_links(self) -> None:
        """Those of processes that have ended, and this one's to blocks that it has freed."""
        for process in self._path.iterdir():
            if not Path("/proc", process.name).exists():
                shutil.rmtree(process, ignore_errors=True)
        for link in self._path.glob(f"{os.getpid()}/*"):
            if not _is_block(link):
                link.unlink()


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _is_block(link: Path) -> bool:
    """A stale link may lead to any file that has the descriptor's number now, and such a file must not be opened."""
    with suppress(OSError):
        return os.readlink(link.readlink()).startswith(f"/memfd:{FILE_NAME}")
    return False


def _open_block(link: Path) -> int | None:
    with suppress(OSError):
        if _is_block(link):
            return os.open(link, os.O_RDONLY | os.O_NONBLOCK)
    return None
