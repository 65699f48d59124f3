import importlib
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.kernels import selector
from baton.kernels.cuda import jit_cache, visibility
from baton.kernels.interface import AttentionParams, AttentionShape
from baton.kernels.selector import choose_kernels
from baton.kernels.self_test import KernelMismatchError, check_kernels
from baton.kernels.torch_backend import TorchAttention, TorchKernels, TorchLinear
from baton.utils import slow_paths
from baton.utils.errors import BatonError
from tests.support.steps import one_thread  # noqa: F401

CPU = torch.device("cpu")
SHAPE = AttentionShape(9, 3, 64, 16, frozenset(map(AttentionParams, [0, 4096])))
NATIVE, FLASHINFER = "baton.kernels.cpu.backend", "baton.kernels.cuda.flashinfer_backend"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(visibility, "_DEVICES", tmp_path)
    monkeypatch.setattr(slow_paths, "_first_details", {})
    for name in "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)


def reported():
    return slow_paths.slow_paths().get("kernels", "")


@pytest.fixture
def gpu(no_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(jit_cache, "prepare_compilers", lambda: None)
    monkeypatch.setattr(selector, "torch_kernels", lambda dtype, gpu: Named(f"torch, gpu={gpu}"))


class Named(TorchKernels):
    def __init__(self, name, fault=None):
        super().__init__(CPU, torch.float32)
        self.name, self.fault = name, fault

    def add_norm(self, *args):
        if isinstance(self.fault, Exception):
            raise self.fault
        return super().add_norm(*args) * (1.1 if self.fault else 1)


def install_native(monkeypatch, **faults):
    """The keywords are the levels, best first."""
    module = SimpleNamespace(available_levels=lambda: list(faults), NativeKernels=lambda _, at: Named(at, faults[at]))
    monkeypatch.setitem(sys.modules, NATIVE, module)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_real_level_passes_and_the_best_is_chosen_quietly(caplog, dtype):
    levels = pytest.importorskip(NATIVE, reason="install with a C++ compiler", exc_type=ImportError).available_levels()
    assert levels[0] in choose_kernels("auto", "auto", dtype, SHAPE).name
    assert all(level in choose_kernels("auto", level, dtype, SHAPE).name for level in levels)
    assert not caplog.records


@pytest.mark.parametrize("name", ["auto", "native"])
def test_a_wrong_or_crashing_level_is_logged_and_stepped_down_from(monkeypatch, caplog, name):
    install_native(monkeypatch, avx512="wrong", avx2=RuntimeError("boom"), portable=None)
    assert choose_kernels(name, "auto", torch.float32, SHAPE).name == "portable"
    assert [record.levelname for record in caplog.records] == ["ERROR", "ERROR", "WARNING"]
    assert "runs on the native portable kernels" in reported() and "avx512 kernels failed" in reported()
    assert "AVX512" in caplog.messages[0] and "norm differs" in caplog.messages[0] and "boom" in caplog.messages[1]


def test_with_every_level_wrong_it_warns_of_the_slower_path(monkeypatch, caplog):
    install_native(monkeypatch, portable="wrong")
    assert choose_kernels("auto", "auto", torch.float32, SHAPE).name == "torch"
    assert "slower path" in caplog.messages[-1] and "plain torch" in reported()


def test_a_missing_extension_is_a_warning_unless_it_was_asked_for(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, NATIVE, None)
    assert choose_kernels("auto", "auto", torch.float32, SHAPE).name == "torch"
    assert "not built" in caplog.text and "slower path" in caplog.text
    for name, level in ("native", "auto"), ("auto", "avx2"):
        with pytest.raises(BatonError, match="not built"):
            choose_kernels(name, level, torch.float32, SHAPE)


@pytest.mark.parametrize(
    ("name", "level", "cause"),
    [
        ("auto", "avx512", "cannot run cpu_level avx512; it has avx2, portable"),
        ("auto", "avx2", "avx2 kernels failed their check"),
        ("native", "avx2", "avx2 kernels failed their check"),
        ("flashinfer", "auto", "need an NVIDIA GPU"),
    ],
)
def test_what_the_user_named_is_never_stepped_down_from(monkeypatch, name, level, cause):
    install_native(monkeypatch, avx2="wrong", portable=None)
    with pytest.raises(BatonError, match=cause):
        choose_kernels(name, level, torch.float32, SHAPE)


@pytest.mark.parametrize(
    ("fault", "cause"), [(None, None), ("wrong", "failed their check"), (BatonError("not float32"), "not float32")]
)
def test_a_gpu_gets_flashinfer_or_else_plain_torch_on_that_gpu(gpu, monkeypatch, caplog, fault, cause):
    monkeypatch.setitem(sys.modules, FLASHINFER, SimpleNamespace(FlashInferKernels=lambda *_: Named("fast", fault)))
    assert choose_kernels("auto", "auto", torch.float32, SHAPE).name == ("torch, gpu=True" if fault else "fast")
    assert cause in reported() if fault else not reported()
    if fault:
        assert cause in caplog.messages[-1] and "slower path" in caplog.messages[-1]
        with pytest.raises(BatonError, match=cause):
            choose_kernels("flashinfer", "auto", torch.float32, SHAPE)


def test_a_gpu_without_flashinfer_is_told_what_to_install(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, FLASHINFER, None)
    assert choose_kernels("auto", "auto", torch.float32, SHAPE).name == "torch, gpu=True"
    assert "baton-serving[cuda]" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="FlashInfer is for Linux")
def test_float32_on_a_gpu_is_reported_unless_plain_torch_was_named(request):
    importlib.import_module(FLASHINFER)  # first, since FlashInfer would ask the pretended GPU for its properties
    request.getfixturevalue("gpu")
    assert choose_kernels("torch", "auto", torch.float32, SHAPE).name == "torch, gpu=True" and not reported()
    assert choose_kernels("auto", "auto", torch.float32, SHAPE).name == "torch, gpu=True"
    assert "plain torch" in reported() and "not float32" in reported()


@pytest.mark.parametrize(
    ("name", "variables", "device", "cuda", "cause"),
    [
        ("auto", {}, "nvidia3", None, "this build of torch has no CUDA"),
        ("auto", {}, "nvidia0", "13.0", "driver supports CUDA 13.0"),
        ("auto", {"NVIDIA_VISIBLE_DEVICES": "GPU-1f"}, "null", "13.0", "runtimeClassName"),
        ("auto", {"NVIDIA_VISIBLE_DEVICES": "all"}, "nvidiactl", "13.0", None),
        ("auto", {"CUDA_VISIBLE_DEVICES": ""}, "nvidia0", "13.0", None),
        ("native", {}, "nvidia0", "13.0", None),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_reported(monkeypatch, tmp_path, name, variables, device, cuda, cause):
    install_native(monkeypatch, portable=None)
    (tmp_path / device).touch()
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert choose_kernels(name, "auto", torch.float32, SHAPE).name == "portable"
    assert cause in reported() if cause else not reported()


@pytest.mark.parametrize("native_bf16", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_plain_torch_computes_in_float32_unless_bf16_is_native(monkeypatch, native_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native_bf16)
    expected = torch.bfloat16 if native_bf16 and dtype == torch.bfloat16 else torch.float32
    assert choose_kernels("torch", "auto", dtype, SHAPE).activation_dtype == expected


def test_flashinfer_is_not_imported_without_a_gpu():
    script = (
        "import sys, torch, baton.engine.executor.model_runner; from baton.kernels.selector import *;"
        "torch.cuda.is_available = lambda: False;"
        "choose_kernels('auto', 'auto', torch.float32, AttentionShape(2, 1, 64, 16));"
        "assert 'flashinfer' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def unmasked_tail(attend, queries, pages, *rest):
    return attend(queries, pages, *rest) + 0 * pages.sum()


FAULTS = [
    (TorchKernels, "linear", lambda real, weight, bias=None, *rest: real(weight, None, *rest), "linear with a bias"),
    (
        TorchKernels,
        "linear",
        lambda real, w, b=None, act=None: real(w.roll(len(w) // 2, 0) if act else w, b, act),
        "gated",
    ),
    (TorchKernels, "linear", lambda real, w, b=None, act=None: real(w, b, act and "silu"), "GELU"),
    (TorchKernels, "add_norm", lambda real, x, y, norm: real(x, y, replace(norm, plus_one=False)), r"1 \+ weight"),
    (TorchKernels, "add_norm", lambda real, residual, *rest: real(residual.clone(), *rest), "residual"),
    (TorchKernels, "attention", lambda real, shape, batch: real(shape, replace(batch, slots=batch.slots ^ 1)), "KV"),
    (TorchLinear, "rows", lambda real, indices: real(indices)[:, 1:], "embedding has the shape"),
    (TorchAttention, "store", lambda real, qkv, pages, rotary, _, s: real(qkv, pages, rotary, None, s), "KV"),
    (TorchAttention, "store", lambda real, qkv, pages, rotary, *rest: real(qkv, pages, rotary.flip(1), *rest), "KV"),
    (
        TorchAttention,
        "attend",
        lambda real, q, kv, p, *r: real(q, kv, AttentionParams(p.window and 6), *r),
        "attention",
    ),
    (TorchAttention, "attend", lambda real, q, *rest: real(q, *rest) * (1.2 if len(q) == 3 else 1), "in decode"),
    (TorchAttention, "attend", unmasked_tail, "attention in prefill"),
]


@pytest.mark.parametrize(("owner", "method", "fault", "operation"), FAULTS)
def test_the_check_allows_bf16_rounding_and_names_a_real_fault(monkeypatch, owner, method, fault, operation):
    kernels, real = TorchKernels(CPU, torch.bfloat16), getattr(owner, method)
    check_kernels(kernels, torch.bfloat16, SHAPE)

    def is_reference(self, first):
        return self is not kernels if owner is TorchKernels else getattr(self, "weight", first).dtype == torch.float32

    def faulty(self, *args):
        return real(self, *args) if is_reference(self, args[0]) else fault(real.__get__(self), *args)

    monkeypatch.setattr(owner, method, faulty)
    with pytest.raises(KernelMismatchError, match=operation):
        check_kernels(kernels, torch.bfloat16, SHAPE)
