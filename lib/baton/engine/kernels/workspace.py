"""Where FlashInfer keeps the kernels that it compiles."""

import logging
import os
import shutil
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)

_VARIABLE = "FLASHINFER_WORKSPACE_BASE"
_KERNELS = ".cache/flashinfer"


def make_writable() -> None:
    """Call it before importing FlashInfer, which writes logs and locks even where every kernel is compiled."""
    base = os.environ.get(_VARIABLE)
    if not base or not os.path.isdir(base) or os.access(base, os.W_OK):
        return
    copy = Path(tempfile.gettempdir(), "baton-kernels")
    log.info("%s is read-only, so FlashInfer works in %s", base, copy)
    if (kernels := Path(base, _KERNELS)).is_dir():
        shutil.copytree(kernels, copy / _KERNELS, dirs_exist_ok=True)
    os.environ[_VARIABLE] = str(copy)
