"""Lets FlashInfer use the kernels in a cache that it cannot write to."""

import logging
import os
import tempfile

log = logging.getLogger(__name__)

_VARIABLE = "FLASHINFER_WORKSPACE_BASE"


def adopt_read_only_cache() -> None:
    """Call it before FlashInfer is imported, which writes a log in its workspace.

    A copy of the cache would be compiled again, as its build files hold absolute paths. But FlashInfer loads what was
    built ahead of time as it is, and that folder has the same layout.
    """
    base = os.environ.get(_VARIABLE)
    if not base or not os.path.isdir(base) or os.access(base, os.W_OK):
        return
    scratch = os.environ[_VARIABLE] = os.path.join(tempfile.gettempdir(), "baton-kernels")
    log.info("%s is read-only, so kernels that it lacks are compiled in %s", base, scratch)
    from flashinfer.jit import env

    if (compiled := base / env.FLASHINFER_JIT_DIR.relative_to(scratch)).is_dir():
        env.FLASHINFER_AOT_DIR = compiled
