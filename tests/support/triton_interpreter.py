"""Runs Triton kernels in its interpreter, on a CPU.

TRITON_INTERPRET would do that for a whole process, and only if set before Triton is imported. This does it for one
test, and adds bfloat16 and FP8 arithmetic and a check of every address. Programs run in turn, so no race can show.
"""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language import target_info
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

interpreted = functools.cache(interpreter.InterpretedFunction)
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def interpret(monkeypatch, launch=lambda name, compute: compute()):
    """Each launch calls `launch` with the kernel's name, and a function that runs it."""
    builder, extents = interpreter.interpreter_builder, []

    def run(kernel, *args, grid, warmup, **kwargs):
        assert min(grid) > 0 and max(grid[1:], default=0) < 1 << 16, f"CUDA refuses the grid {grid}"

        def compute():
            extents[:] = [_extent(each) for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
            # Triton's own functions, such as tl.sum, use the language through tl.core.
            scope = patch_language(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            # Triton 3.6 takes int() of an array of one value, which numpy 2.4 refuses.
            scope.set_attr(tl.tensor, "__index__", lambda it: it.handle.data.item())
            try:
                with np.errstate(over="ignore", invalid="ignore"):  # exp() may overflow, and unused rows be NaN
                    interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)
            finally:
                scope.restore()

        launch(kernel.fn.__name__, compute)

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            assert any(start <= low and high < end for start, end in extents), "an address is outside every argument"

    def dot(a, b, *rest):
        wide = (cast(each, tl.float32) if each.dtype in (tl.bfloat16, tl.float8e4nv) else each for each in (a, b))
        return real.dot(*wide, *rest)

    def cast(source, to):
        if source.dtype.scalar == tl.float8e4nv:
            return cast(interpreter.TensorHandle(_FP8_VALUES[source.data], tl.float32), to)
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if (source.dtype.scalar, to.scalar) == (tl.float32, tl.bfloat16):  # The interpreter's would truncate.
            bits = np.ascontiguousarray(source.data).view(np.uint32)
            return interpreter.TensorHandle(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16), tl.bfloat16)
        return real.cast(source, to)

    def convert(source, to, rounding):
        """The interpreter's own rounds some values to the wrong FP8 code. A card's saturates."""
        if to.scalar == tl.float8e4nv:
            values = np.clip(cast(source, tl.float32).data, -448, 448)
            with _disable_current_modes():
                codes = torch.from_numpy(np.array(values)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            return interpreter.TensorHandle(codes, tl.float8e4nv)
        return cast(source, to) if source.dtype.scalar == tl.float8e4nv else real.convert(source, to, rounding)

    def arithmetic(a, b, operation):
        """The interpreter's own would take bfloat16 for integers."""
        if a.dtype.scalar != tl.bfloat16:
            return real.arithmetic(a, b, operation)
        return cast(real.arithmetic(cast(a, tl.float32), cast(b, tl.float32), operation), tl.bfloat16)

    patch_language = interpreter._patch_lang
    real = SimpleNamespace(
        dot=builder.create_dot,
        cast=builder.cast_impl,
        arithmetic=builder.binary_op,
        convert=builder.create_fp_to_fp,
        load=builder.create_masked_load,
        store=builder.create_masked_store,
    )
    monkeypatch.setattr(target_info, "current_target", lambda: None)  # It runs no PTX, even beside a card.
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", lambda it, *args, **kw: interpreted(it.fn).rewrite()(*args, **kw))
    monkeypatch.setattr(interpreter, "_patch_lang", lambda _: SimpleNamespace(restore=lambda: None))
    # It takes a third of the time, and reports nothing outside debug mode.
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(builder, "create_dot", dot)
    monkeypatch.setattr(builder, "cast_impl", cast)
    monkeypatch.setattr(builder, "binary_op", arithmetic)
    monkeypatch.setattr(builder, "create_fp_to_fp", convert)
    monkeypatch.setattr(builder, "create_masked_load", lambda *args: check(*args[:2]) or real.load(*args))
    monkeypatch.setattr(builder, "create_masked_store", lambda *args: check(args[0], args[2]) or real.store(*args))


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
