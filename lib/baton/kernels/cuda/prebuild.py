"""Compiles FlashInfer's modules for the usual shapes, and installs them in this Python environment. It needs no GPU.

    python -m baton.kernels.cuda.prebuild 9.0

The Dockerfile copies only this file and those that it imports, so that other changes do not repeat the build.
"""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from baton.kernels.cuda.jit_cache import CACHE_VARIABLE, limit_build_jobs, prebuilt_folder

LATENT = 576  # as a head size, it stands for MLA's latent of 512 and its rotated key of 64
# Of a module's eight files of kernels, Baton calls only the paged and causal one. The others are left out, and the
# loader never looks for their symbols, since it binds them lazily.
_UNUSED_SOURCE = re.compile(r"batch_prefill_(ragged_.*|paged_.*_mask_[^1])\.cu")


class FlashInferModule(NamedTuple):
    """What decides which module a wrapper in `flashinfer_prefill.py` asks for."""

    dtype: torch.dtype
    head_size: int
    window: bool = False
    fp8: bool = False


# float16 is mostly the dtype of AWQ and GPTQ checkpoints.
_DTYPES_AND_HEAD_SIZES = (torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 128)
_USUAL = [
    FlashInferModule(*each, *flags) for each in _DTYPES_AND_HEAD_SIZES for flags in product((False, True), repeat=2)
]
_USUAL.append(FlashInferModule(torch.bfloat16, LATENT))


def prebuild(capability: str, modules: Sequence[FlashInferModule] = _USUAL) -> None:
    """Builds those that are not yet installed. FlashInfer must not have been imported, since that fixes its folders."""
    limit_build_jobs()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({CACHE_VARIABLE: scratch, "FLASHINFER_CUDA_ARCH_LIST": capability})
        from flashinfer.jit import build_jit_specs

        folder = prebuilt_folder()
        specs = [_spec(module, hopper=capability.startswith("9.")) for module in modules]
        if not (specs := [spec for spec in specs if not (folder / spec.name / spec.jit_library_path.name).exists()]):
            return
        folder.mkdir(parents=True, exist_ok=True)  # so that a lack of permission shows before the build
        print(f"Compiling {len(specs)} modules into {folder}, with {os.environ['MAX_JOBS']} jobs", flush=True)
        build_jit_specs(specs, skip_prebuilt=False)
        for spec in specs:
            (folder / spec.name).mkdir(exist_ok=True)
            partial = shutil.copy(spec.jit_library_path, folder / spec.name / "partial")
            os.replace(partial, folder / spec.name / spec.jit_library_path.name)


def _spec(module: FlashInferModule, hopper: bool) -> Any:
    """Hopper takes FlashAttention-3, except for FP8 KV."""
    from flashinfer.jit import gen_batch_mla_module, gen_batch_prefill_module

    backend, dtype = "fa3" if hopper and not module.fp8 else "fa2", module.dtype
    if module.head_size == LATENT:
        return gen_batch_mla_module(backend, dtype, dtype, dtype, torch.int32, 512, 64, use_profiler=False)
    spec = gen_batch_prefill_module(
        backend=backend,
        dtype_q=dtype,
        dtype_kv=torch.float8_e4m3fn if module.fp8 else dtype,
        dtype_o=dtype,
        dtype_idx=torch.int32,
        head_dim_qk=module.head_size,
        head_dim_vo=module.head_size,
        pos_encoding_mode=0,
        use_sliding_window=module.window,
        use_logits_soft_cap=False,
        use_fp16_qk_reduction=False,
    )
    spec.sources = [each for each in spec.sources if not _UNUSED_SOURCE.fullmatch(each.name)]
    return spec


def _capability(text: str) -> str:
    if not re.fullmatch(r"([89]|1\d)\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability of 8.0 or later, such as 9.0")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile FlashInfer's modules for the usual shapes.")
    parser.add_argument("capability", type=_capability, help="the GPU's compute capability, such as 9.0 for an H100")
    prebuild(parser.parse_args().capability)
