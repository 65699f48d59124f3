"""Where compiled GPU kernels are found and kept, and how many compilers may run at once.

FlashInfer first looks for a module in one folder of ahead-of-time (AOT) builds, by its name alone. Only if it is not
there does it build the module in its cache. It reads its variables once, as it is imported.
"""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from baton.utils.cgroups import cpu_limit, memory_limit

log = logging.getLogger(__name__)

CACHE_VARIABLE = "FLASHINFER_WORKSPACE_BASE"
_JOB_BYTES = 4 << 30  # allowed for each nvcc process
_RUNS_CODE_OF = {"86": "80"}  # sm_86 runs the code for sm_80


def prepare_compilers() -> None:
    """Call it before FlashInfer is imported."""
    limit_build_jobs()
    share_cache_with_triton()
    use_compiled_modules()


def limit_build_jobs() -> None:
    """Without MAX_JOBS, ninja starts a compiler for each core, however little memory the container has."""
    if not os.environ.get("MAX_JOBS", "").isdecimal():
        available = psutil.virtual_memory().available
        os.environ["MAX_JOBS"] = str(build_jobs(cpu_limit(), min(memory_limit() or available, available)))


def build_jobs(cores: float, memory_bytes: int) -> int:
    """One job's share of the memory is left to the worker itself."""
    return max(1, min(int(cores), memory_bytes // _JOB_BYTES - 1))


def share_cache_with_triton() -> None:
    """Triton's kernels go beside FlashInfer's if that folder can be written, and otherwise under HOME."""
    if (base := os.environ.get(CACHE_VARIABLE)) and os.access(base, os.W_OK):
        os.environ.setdefault("TRITON_HOME", base)


def prebuilt_folder() -> Path:
    """Where `prebuild` installs the modules for this release of FlashInfer and this process's GPUs.

    Each architecture has a folder, so that a GPU of any other finds nothing and compiles its own.
    """
    from flashinfer.jit import env

    version, architecture = env.FLASHINFER_WORKSPACE_DIR.parts[-2:]
    return Path(sys.prefix, "share/baton/kernels", version, _RUNS_CODE_OF.get(architecture, architecture))


def use_compiled_modules() -> None:
    """Lets FlashInfer load the prebuilt modules, and those of a cache that it cannot write to.

    A copy of that cache would be compiled again, as its build files hold absolute paths. But it has the layout of the
    AOT folder.
    """
    base, scratch = os.environ.get(CACHE_VARIABLE, ""), os.path.join(tempfile.gettempdir(), "baton-kernels")
    if read_only := os.path.isdir(base) and not os.access(base, os.W_OK):
        log.info("%s is read-only, so kernels that it lacks are compiled in %s", base, scratch)
        os.environ[CACHE_VARIABLE] = scratch  # The import writes a log there.
    from flashinfer.jit import env

    folders = [prebuilt_folder(), *([base / env.FLASHINFER_JIT_DIR.relative_to(scratch)] if read_only else [])]
    match [folder for folder in folders if folder.is_dir()]:
        case [only]:
            env.FLASHINFER_AOT_DIR = only
        case [_, _] as both:
            env.FLASHINFER_AOT_DIR = _link_modules(both, env.FLASHINFER_WORKSPACE_DIR / "aot")


def _link_modules(folders: list[Path], links: Path) -> Path:
    """Of two modules with one name, the earlier folder's is linked."""
    links.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        for library in folder.glob("*/*.so"):
            with suppress(FileExistsError):  # Another rank may have made the link, too.
                (links / library.parent.name).symlink_to(library.parent.resolve())
    return links
