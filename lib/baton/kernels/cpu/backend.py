"""The C++ back end for CPUs. Importing this raises ImportError where the extension was not built.

The extension takes bare addresses, so every tensor is checked here. It checks the indices itself.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

import baton.kernels.cpu._native as _native
from baton.kernels.cpu.buffers import ActivationBuffers
from baton.kernels.interface import Attention, AttentionMetadata, AttentionShape, Expert, Norm
from baton.kernels.torch_backend import LoopedExperts
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.quantization.fp8 import BLOCK, FP8, Fp8Weight, Weight, alike
from baton.utils.errors import BatonError

STORAGE_DTYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}
_CPU = torch.device("cpu")


def available_levels() -> list[str]:
    """The instruction sets that this processor can run, best first."""
    return _native.levels()


def _address(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> int:
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {tuple(shape)} on the CPU, not {tensor.dtype} "
            f"of shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


class NativeLinear:
    def __init__(self, owner: "NativeKernels", weights: Sequence[Weight], bias: Tensor | None) -> None:
        """With two weights, it is gated."""
        weights, self._new = alike(weights), owner.activations.new
        if len(shape := weights[0].shape) != 2 or not shape.numel():
            raise ValueError(f"weight must be a matrix with values, not of shape {tuple(shape)}")
        self._outputs, self._inputs = shape
        self._sums = len(weights) * self._outputs
        scaled = [each for each in weights if isinstance(each, Fp8Weight)]
        kernels, dtype = (owner.compiled_fp8, FP8) if scaled else (owner.compiled, owner.dtype)
        weight, *up = ((each.values if isinstance(each, Fp8Weight) else each).contiguous() for each in weights)
        bias = None if bias is None else bias.float().contiguous()
        scales = torch.cat([each.block_scales for each in scaled]).contiguous() if scaled else None
        self.packed = _native.Linear(
            kernels,
            _address("weight", weight, shape, dtype),
            _address("up", up[0], shape, dtype) if up else 0,
            0 if bias is None else _address("bias", bias, (self._sums,)),
            0 if scales is None else _address("scales", scales, (self._sums, -(-self._inputs // BLOCK))),
            self._outputs,
            self._inputs,
            torch.get_num_threads(),
        )

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._new(rows, self._outputs)
        self.packed.apply(
            _address("x", x, (rows, self._inputs)),
            0 if addend is None else _address("addend", addend, (rows, self._sums)),
            rows,
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        indices = indices.contiguous()
        count = indices.numel()
        out = self._new(count, self._inputs)
        self.packed.rows(_address("indices", indices, (count,), torch.int64), count, out.data_ptr())
        return out


class NativeLoRA:
    def __init__(self, owner: "NativeKernels", inputs: int, outputs: Sequence[int], slots: int) -> None:
        self._owner, self._inputs, self._outputs = owner, inputs, sum(outputs)
        self._slots = _native.LowRank(inputs, list(outputs), slots)

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        self._slots.clear(slot)
        for part, pair in enumerate(pairs):
            if pair:
                self._slots.load(slot, part, self._owner.linear(pair[0]).packed, self._owner.linear(pair[1]).packed)

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._owner.activations.new(rows, self._outputs)
        addresses = _address("x", x, (rows, self._inputs)), _address("slots", slots, (rows,), torch.int32)
        self._slots.apply(*addresses, rows, out.data_ptr(), torch.get_num_threads())
        return out


class NativeAttention:
    def __init__(self, owner: "NativeKernels", shape: AttentionShape, batch: AttentionMetadata) -> None:
        kernels, dtype = (owner.compiled_fp8, FP8) if shape.fp8 else (owner.compiled, owner.dtype)
        self._new = owner.activations.new
        indices = batch.positions, batch.slots, batch.query_starts, batch.page_starts, batch.pages, batch.kv_lengths
        self.planned = _native.Attention(
            kernels, shape.heads, shape.kv_heads, shape.head_size, shape.page_size, *map(Tensor.tolist, indices)
        )
        tokens = batch.positions.numel()
        self._dtype = dtype
        self._head_size = shape.head_size
        self._page_shape = (2, shape.kv_heads, shape.page_size, shape.head_size)
        self.qkv_shape = (tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_size)
        self._out_shape = (tokens, shape.heads * shape.head_size)

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor,
        head_norms: tuple[Norm, Norm] | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """The queries stay where they are, so the result is all of `qkv`."""
        qkv = qkv.contiguous()
        page_count, positions = pages.shape[0], rotary.shape[0]
        self.planned.store(
            _address("qkv", qkv, self.qkv_shape),
            _address("pages", pages, (page_count, *self._page_shape), self._dtype),
            page_count,
            _address("rotary", rotary, (positions, self._head_size)),
            positions,
            *(self._head_norm(head_norms[0]) if head_norms else (0, 0.0)),
            *(self._head_norm(head_norms[1]) if head_norms else (0, 0.0)),
            *scales,
            torch.get_num_threads(),
        )
        return qkv

    def attend(self, queries: Tensor, pages: Tensor, window: int, scales: KVScales = UNSCALED) -> Tensor:
        page_count = pages.shape[0]
        out = self._new(*self._out_shape)
        self.planned.attend(
            _address("queries", queries, self.qkv_shape),
            _address("pages", pages, (page_count, *self._page_shape), self._dtype),
            page_count,
            window,
            *scales,
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def _head_norm(self, norm: Norm) -> tuple[int, float]:
        return _address("A head norm's weight", norm.weight, (self._head_size,)), norm.eps


class NativeKernels:
    """Runs on `torch.get_num_threads()` threads. `level` is "auto" or one of `available_levels()`."""

    device = _CPU
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, level: str = "auto") -> None:
        levels = available_levels()
        if level == "auto":
            level = levels[0]
        if level not in levels:
            raise BatonError(f"This processor cannot run the {level!r} kernels. It can run: {', '.join(levels)}.")
        if dtype not in STORAGE_DTYPES:
            raise BatonError(f"The native kernels cannot store {dtype}, only {', '.join(STORAGE_DTYPES.values())}.")
        self.name = f"native ({level})"
        self.dtype = dtype
        self.activations = ActivationBuffers()
        self.compiled = _native.find_kernels(level, STORAGE_DTYPES[dtype])
        self.compiled_fp8 = _native.find_kernels(level, "float8")

    def linear(self, weight: Weight, bias: Tensor | None = None) -> NativeLinear:
        return NativeLinear(self, [weight], bias)

    def gated_linear(self, gate: Weight, up: Weight, bias: Tensor | None = None) -> NativeLinear:
        return NativeLinear(self, [gate, up], bias)

    def experts(self, experts: Iterable[Expert]) -> LoopedExperts:
        return LoopedExperts(self, experts)

    def low_rank(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> NativeLoRA:
        return NativeLoRA(self, inputs, outputs, slots)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        rows, size = shape = residual.shape
        out = self.activations.new(rows, size)
        self.compiled.add_norm(
            _address("residual", residual, shape),
            0 if update is None else _address("update", update, shape),
            _address("The norm's weight", norm.weight, (size,)),
            norm.eps,
            rows,
            size,
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def attention(self, shape: AttentionShape, batch: AttentionMetadata) -> NativeAttention:
        return NativeAttention(self, shape, batch)

    def record(
        self, forward: Callable[[Tensor, Attention], Tensor], example: Tensor, attention: Attention
    ) -> Callable[[Tensor, Attention], Tensor]:
        assert isinstance(attention, NativeAttention)
        tape, qkv_shape = _native.Tape(), attention.qkv_shape
        with self.activations.lasting():
            embeddings = self.activations.new(*example.shape)
            tape.record(True)
            try:
                result = forward(embeddings, attention)
            finally:
                tape.record(False)

        def play(inputs: Tensor, step: Attention) -> Tensor:
            if not isinstance(step, NativeAttention) or step.qkv_shape != qkv_shape:
                raise ValueError("A tape can play only a step of the size that it recorded")
            embeddings.copy_(inputs)
            tape.play(step.planned)
            return result

        return play
