"""Compiles FlashInfer's modules for the usual shapes, and installs them in this Python environment. It needs no GPU.

    python -m baton.kernels.cuda.prebuild 9.0

The Dockerfile copies only this file and those that it imports, so that other changes do not repeat the build.
"""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from baton.kernels.cuda.jit_cache import CACHE_VARIABLE, limit_build_jobs, prebuilt_folder

# float16 is mostly the dtype of AWQ and GPTQ checkpoints.
_DTYPES_AND_HEAD_SIZES = (torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 128)
_LATENT_SIZES = 512, 64


def prebuild(capability: str) -> None:
    """FlashInfer must not have been imported, since that fixes its architecture and its folders."""
    limit_build_jobs()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update({CACHE_VARIABLE: scratch, "FLASHINFER_CUDA_ARCH_LIST": capability})
        from flashinfer.jit import build_jit_specs

        modules, folder = list(_usual_modules(hopper=capability.startswith("9."))), prebuilt_folder()
        folder.mkdir(parents=True, exist_ok=True)  # so that a lack of permission shows before the build
        print(f"Compiling {len(modules)} modules into {folder}, with {os.environ['MAX_JOBS']} jobs", flush=True)
        build_jit_specs(modules, skip_prebuilt=False)
        for module in modules:
            (folder / module.name).mkdir(exist_ok=True)
            shutil.copy(module.jit_library_path, folder / module.name)


def _usual_modules(hopper: bool) -> Iterator[Any]:
    """Those that the wrappers in `flashinfer_prefill.py` ask for. Hopper takes FlashAttention-3, except for FP8 KV."""
    from flashinfer.jit import gen_batch_mla_module, gen_batch_prefill_module

    for (dtype, head_size), window, fp8 in product(_DTYPES_AND_HEAD_SIZES, (False, True), (False, True)):
        yield gen_batch_prefill_module(
            backend="fa3" if hopper and not fp8 else "fa2",
            dtype_q=dtype,
            dtype_kv=torch.float8_e4m3fn if fp8 else dtype,
            dtype_o=dtype,
            dtype_idx=torch.int32,
            head_dim_qk=head_size,
            head_dim_vo=head_size,
            pos_encoding_mode=0,
            use_sliding_window=window,
            use_logits_soft_cap=False,
            use_fp16_qk_reduction=False,
        )
    dtypes = torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32
    yield gen_batch_mla_module("fa3" if hopper else "fa2", *dtypes, *_LATENT_SIZES, use_profiler=False)


def _capability(text: str) -> str:
    if not re.fullmatch(r"([89]|1\d)\.\d", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability of 8.0 or later, such as 9.0")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile FlashInfer's modules for the usual shapes.")
    parser.add_argument("capability", type=_capability, help="the GPU's compute capability, such as 9.0 for an H100")
    prebuild(parser.parse_args().capability)
