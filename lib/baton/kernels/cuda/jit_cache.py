"""Where compiled GPU kernels are kept, so that the workers of a pool can share them."""

import logging
import os
import tempfile

log = logging.getLogger(__name__)

_VARIABLE = "FLASHINFER_WORKSPACE_BASE"


def share_cache_with_triton() -> None:
    """Triton's kernels go beside FlashInfer's if that folder can be written, and otherwise under HOME."""
    if (base := os.environ.get(_VARIABLE)) and os.access(base, os.W_OK):
        os.environ.setdefault("TRITON_HOME", base)


def adopt_read_only_cache() -> None:
    """Lets FlashInfer load from a cache that it cannot write to. Call it before the import, which writes a log there.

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
