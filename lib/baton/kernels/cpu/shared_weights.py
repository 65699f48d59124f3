"""Lets the workers of one `baton up` map one copy of their packed weights.

Every worker packs every weight. As each block of weights is finished, the worker maps another's block in its place if
all their bytes are equal, and otherwise offers its own. So no key has to tell which weights may be shared.
"""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from baton.kernels.cpu import _native
from baton.utils.memfds import descriptor_path
from baton.utils.weight_folder import FILE_NAME, WeightFolder

log = logging.getLogger(__name__)

_folder: ContextVar[WeightFolder | None] = ContextVar("weight_folder", default=None)


@contextmanager
def share_weights(path: Path) -> Iterator[None]:
    """Shares the weights that this thread packs inside the block. Workers share if they pack the same, in one order."""
    folder = WeightFolder(path)
    with suppress(OSError):
        folder.remove_stale_links()
    token = _folder.set(folder)
    _native.collect_blocks(True)
    try:
        yield
    finally:
        _native.collect_blocks(False)
        share_finished_blocks()
        _folder.reset(token)


def share_finished_blocks() -> None:
    """Called after each weight is packed, so that a loading worker holds few private blocks at a time."""
    if not (folder := _folder.get()):
        return
    try:
        for block in _native.take_finished_blocks():
            _share(block, folder)
    except (OSError, RuntimeError) as error:
        log.warning("This worker cannot share its weights, and keeps a copy of its own: %s", error)
        _folder.set(None)


def _share(block: _native.WeightBlock, folder: WeightFolder) -> None:
    digest = block.digest()
    with folder.lock():
        for file in folder.find(digest):
            if _is_sealed(file) and (held := block.replace_with(file)) >= 0:
                break
        else:
            held = _move_to_new_file(block)
        folder.add(digest, held)


def _move_to_new_file(block: "_native.WeightBlock") -> int:
    with open(os.memfd_create(FILE_NAME, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "rb") as writable:
        os.fchmod(writable.fileno(), 0o400)
        block.copy_to(writable.fileno())
        fcntl.fcntl(writable, fcntl.F_ADD_SEALS, _seals())
        # Before Linux 6.7, a sealed file can be mapped only through a read-only descriptor.
        with descriptor_path(writable.fileno()).open("rb") as file:
            return block.replace_with(file.fileno())


def _is_sealed(file: int) -> bool:
    with suppress(OSError):
        return fcntl.fcntl(file, fcntl.F_GET_SEALS) & _seals() == _seals()
    return False


def _seals() -> int:
    """With these, no process can change a block any more. Only Linux has their names."""
    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
