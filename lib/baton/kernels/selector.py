"""Picks the fastest back end that gives the right answers here."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

from baton.kernels.cuda import jit_cache
from baton.kernels.cuda.visibility import report_unusable_gpu
from baton.kernels.interface import AttentionShape, Kernels
from baton.kernels.recurrent import RecurrentKernel, RecurrentShape, SupportsRecurrent, TorchRecurrent
from baton.kernels.self_test import check_kernels, check_recurrent
from baton.kernels.torch_backend import TorchKernels
from baton.utils.errors import BatonError
from baton.utils.slow_paths import report_slow_path

log = logging.getLogger(__name__)

Name = Literal["auto", "flashinfer", "native", "torch"]
Candidates = dict[str, Callable[[], Kernels]]  # by label, best first


def choose_kernels(name: Name, cpu_level: str, dtype: torch.dtype, shape: AttentionShape) -> Kernels:
    """Falls back from what fails and reports that, but never from a back end or a CPU level that the user named."""
    if name == "auto":
        report_unusable_gpu()
    gpu = torch.cuda.is_available()
    plain: Candidates = {"torch": partial(torch_kernels, dtype, gpu)}
    if name == "torch":
        return _first_correct(plain, dtype, shape)
    on_gpu = name == "flashinfer" or (name == "auto" and gpu)
    try:
        return _first_correct(_flashinfer(dtype, shape, gpu) if on_gpu else _native(dtype, cpu_level), dtype, shape)
    except BatonError as error:
        if name != "auto" or (cpu_level != "auto" and not on_gpu):
            raise
        report_slow_path("kernels", f"The model runs on plain torch, which is the slower path. {error}")
        return _first_correct(plain, dtype, shape)


def choose_recurrent(
    kernels: Kernels, shape: RecurrentShape, groups: int, delta: bool, max_tokens: int
) -> RecurrentKernel:
    """The back end's fused kernel if it passes its check on this shape, and else plain torch's."""
    if isinstance(kernels, SupportsRecurrent):
        try:
            check_recurrent(kernels, shape, groups, delta)
        except Exception as error:  # a compiler, a driver or a kernel may raise anything
            cause = f"{type(error).__name__}: {error}"
            report_slow_path("kernels", f"THE RECURRENT KERNEL FAILED ITS CHECK, so it takes the slower path: {cause}")
        else:
            return kernels.recurrent(max_tokens)
    return TorchRecurrent(kernels)


def _first_correct(candidates: Candidates, dtype: torch.dtype, shape: AttentionShape) -> Kernels:
    faults: list[str] = []
    for label, make in candidates.items():
        try:
            kernels = make()
            check_kernels(kernels, dtype, shape)
        except BatonError as error:
            raise BatonError(f"The {label} kernels cannot be used: {error}") from None
        except Exception as error:  # a compiler, a driver or a kernel may raise anything
            log.error("THE %s KERNELS FAILED THEIR CHECK: %s: %s", label.upper(), type(error).__name__, error)
            faults.append(f"The {label} kernels failed their check: {error}")
        else:
            if faults:
                report_slow_path("kernels", f"The model runs on the {label} kernels, a slower path. {faults[0]}")
            return kernels
    raise BatonError(". ".join(faults))


def _flashinfer(dtype: torch.dtype, shape: AttentionShape, gpu: bool) -> Candidates:
    if not gpu:
        raise BatonError("The flashinfer kernels need an NVIDIA GPU, and torch finds none")

    def make() -> Kernels:
        try:
            jit_cache.prepare_compilers()
            from baton.kernels.cuda.flashinfer_backend import FlashInferKernels
        except ImportError as error:
            raise BatonError(f"{error}; install baton-serving[cuda]") from None
        log.info("Checking the GPU kernels. Compiling those that are not cached takes minutes.")
        return FlashInferKernels(torch.device("cuda", torch.cuda.current_device()), dtype, shape)

    return {"flashinfer": make}


def _native(dtype: torch.dtype, cpu_level: str) -> Candidates:
    try:
        from baton.kernels.cpu.backend import NativeKernels, available_levels
    except ImportError as error:
        raise BatonError(f"The native kernels were not built; reinstall with a C++ compiler ({error})") from None
    levels = available_levels()
    if cpu_level not in ("auto", *levels):
        raise BatonError(f"This processor cannot run cpu_level {cpu_level}; it has {', '.join(levels)}")
    allowed = [level for level in levels if cpu_level in ("auto", level)]
    return {f"native {level}": partial(NativeKernels, dtype, level) for level in allowed}


def torch_kernels(dtype: torch.dtype, gpu: bool) -> Kernels:
    """Emulated 16-bit arithmetic is many times slower than float32."""
    if gpu:
        device = torch.device("cuda", torch.cuda.current_device())
        native = dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device = torch.device("cpu")
        native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return TorchKernels(device, dtype if native else torch.float32)
