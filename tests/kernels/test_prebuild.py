"""FlashInfer's real generators, build files, wrappers and look-up. Only the compilers and the GPU are stand-ins."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.tools import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="FlashInfer is for Linux")]

DOCKERFILE = (ROOT / "Dockerfile").read_text()
STAGE = DOCKERFILE.partition("AS cuda-kernels\n")[2].partition("\nFROM ")[0]

# Its output lists the architectures that it and the compilers of its inputs were asked for.
COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "release 13.0, V13.0" && exit
for word; do
  case $word in -gencode=*) echo "${word##*=}" ;; *.cuda.o) [ "$last" = -o ] || cat "$word" ;; esac
  last=$word
done > "$(echo "$@" | sed 's/.* -o //')"
"""
BUILD = (
    "import runpy, sys; sys.prefix = sys.argv.pop(1); runpy.run_module('baton.kernels.cuda.prebuild', None, '__main__')"
)
# Plans each shape as a worker does, and prints the library that FlashInfer loads for it, or null if it would compile.
LOAD = """
import json, os, sys, torch
sys.prefix, read_only = sys.argv[1:3]
capability = tuple(map(int, os.environ["FLASHINFER_CUDA_ARCH_LIST"].split(".")))
access, empty = os.access, torch.empty
os.access = lambda path, *rest, **more: path != read_only and access(path, *rest, **more)
from baton.kernels.cuda.jit_cache import prepare_compilers
prepare_compilers()
import flashinfer, tvm_ffi
from baton.kernels.cuda.flashinfer_prefill import prefill_class
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.metadata import attention_metadata

class Loaded(BaseException):
    pass

def load(path):
    raise Loaded(os.path.realpath(path))

def library(dtype, shape):
    metadata = attention_metadata([0], [40], [[0, 1, 2]], shape.page_size)
    prefill = prefill_class(shape)(shape, dtype, torch.zeros(1024, dtype=torch.uint8))
    try:
        prefill.plan(metadata, metadata.pages, 0, 1)
    except Loaded as loaded:
        return str(loaded)
    except flashinfer.jit.MissingJITCacheError:
        return None
    raise AssertionError("It asked for no module")

tvm_ffi.load_module, torch.version.cuda = load, "13.0"
flashinfer.utils.get_compute_capability = flashinfer.mla._core.get_compute_capability = lambda device: capability
torch.empty = lambda *sizes, pin_memory=False, **more: empty(*sizes, **more)
usual = [
    library(dtype, AttentionShape(8, 2, size, 16, frozenset([AttentionParams(window)]), fp8=fp8))
    for dtype, size in [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.bfloat16, 256), (torch.float16, 128)]
    for window in (0, 1024)
    for fp8 in (False, True)
]
latent = AttentionShape(16, 1, 576, 16, frozenset([AttentionParams(scale=0.1, value_size=512)]), planes=1)
unusual = library(torch.float16, AttentionShape(8, 2, 64, 16))
print(json.dumps([[*usual, library(torch.bfloat16, latent)], unusual]))
"""


def run(folder, *arguments, **variables):
    compiler = folder / "cuda/bin/nvcc"
    compiler.parent.mkdir(parents=True, exist_ok=True)
    compiler.write_text(COMPILER), compiler.chmod(0o755)
    variables |= {"CUDA_HOME": folder / "cuda", "CXX": compiler, "TMPDIR": folder, "HOME": folder}
    variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return subprocess.check_output([sys.executable, "-c", *arguments], env=os.environ | variables, text=True)


def loaded(folder, capability, cache, read_only=False):
    variables = {"FLASHINFER_CUDA_ARCH_LIST": capability, "FLASHINFER_WORKSPACE_BASE": cache}
    printed = run(folder, LOAD, folder / "venv", cache if read_only else "", FLASHINFER_DISABLE_JIT="1", **variables)
    return json.loads(printed.splitlines()[-1])


def build(folder, capability):
    run(folder, BUILD, folder / "venv", capability)
    return sorted((folder / "venv").rglob("*.so"))


@pytest.mark.parametrize(("built_for", "code", "card"), [("9.0", "sm_90a", "9.0"), ("8.0", "sm_80", "8.6")])
def test_the_modules_that_are_built_are_those_that_a_worker_asks_for(tmp_path, built_for, code, card):
    libraries = build(tmp_path, built_for)
    assert {word for each in libraries for word in each.read_text().split()} == {code}
    usual, unusual = loaded(tmp_path, card, tmp_path / "cache")
    assert sorted(usual) == list(map(str, libraries)) and unusual is None


def test_a_read_only_cache_adds_to_them_and_another_card_takes_none(tmp_path):
    libraries, cache = build(tmp_path, "10.0"), tmp_path / "cache"
    assert set(loaded(tmp_path, "12.0", cache)[0]) == {None}

    like = next(each for each in libraries if re.search("kv_f16.*swa_False", each.name))
    name = like.stem.replace("_128_", "_64_")
    cached = cache / ".cache/flashinfer" / like.parts[-4] / "100a/cached_ops" / name / f"{name}.so"
    cached.parent.mkdir(parents=True)
    shutil.copy(like, cached)
    usual, unusual = loaded(tmp_path, "10.0", cache, read_only=True)
    assert sorted(usual) == list(map(str, libraries)) and unusual == str(cached)


def test_the_dockerfile_builds_with_the_packages_of_a_worker_and_copies_what_it_runs():
    cuda = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    bounded = [each for each in cuda if each.startswith(("flashinfer", "nvidia-cutlass"))]
    assert len(bounded) == 2 and all(each in STAGE for each in bounded)
    copied = re.findall(r"lib/(\S+)\.py", STAGE)
    sources = "".join((ROOT / f"lib/{each}.py").read_text() for each in copied)
    needed = re.findall(r"(?:from|import|-m) (baton\.[\w.]+)", sources + STAGE)
    assert {each.replace(".", "/") for each in needed} == set(copied)
