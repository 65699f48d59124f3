"""The C++ back end for CPUs. Importing this raises ImportError where the extension was not built.

The extension takes bare addresses, so every tensor is checked here. It checks the indices itself.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.graph import Buffers, GraphRecorder
from baton.kernels.fp8 import BLOCK, FP8
from baton.kernels.interface import (
    Activation,
    AttentionKernel,
    AttentionParams,
    AttentionShape,
    CpuGraph,
    LinearKernel,
    RMSNormParams,
    Routing,
    is_gated,
)
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.torch_backend import ActivatedLinear, activate
from baton.kernels.torch_moe import route
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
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
    def __init__(
        self,
        owner: "NativeKernels",
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> None:
        if weight.dim() != 2 or not weight.numel() or (activation and len(weight) % 2):
            raise ValueError(f"weight must be a matrix with values, and halves if gated, not {tuple(weight.shape)}")
        self._new_result = owner.new_result
        self._sums, self._inputs = weight.shape
        self._outputs = self._sums // 2 if activation else self._sums
        kernels, dtype = (owner.compiled, owner.dtype) if scales is None else (owner.compiled_fp8, FP8)
        weight, blocks = weight.contiguous(), (self._sums, -(-self._inputs // BLOCK))
        bias = None if bias is None else bias.float().contiguous()
        scales = None if scales is None else scales.expand(blocks).contiguous()
        self.packed = _native.Linear(
            kernels,
            _address("weight", weight, weight.shape, dtype),
            weight[self._outputs :].data_ptr() if activation else 0,
            0 if bias is None else _address("bias", bias, (self._sums,)),
            0 if scales is None else _address("scales", scales, blocks),
            self._outputs,
            self._inputs,
            activation == "gelu_tanh",
            torch.get_num_threads(),
        )

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._new_result(rows, self._outputs)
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
        out = self._new_result(count, self._inputs)
        self.packed.rows(_address("indices", indices, (count,), torch.int64), count, out.data_ptr())
        return out


class NativeLoRA:
    def __init__(self, owner: "NativeKernels", inputs: int, outputs: Sequence[int], slots: int) -> None:
        self._owner, self._inputs, self._outputs = owner, inputs, sum(outputs)
        self._slots = _native.LoRA(inputs, list(outputs), slots)

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        self._slots.clear(slot)
        for part, pair in enumerate(pairs):
            if pair:
                self._slots.load(slot, part, *(NativeLinear(self._owner, it, None, None, None).packed for it in pair))

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._owner.new_result(rows, self._outputs)
        addresses = _address("x", x, (rows, self._inputs)), _address("slots", slots, (rows,), torch.int32)
        self._slots.apply(*addresses, rows, out.data_ptr(), torch.get_num_threads())
        return out


class NativeAttention:
    def __init__(self, owner: "NativeKernels", shape: AttentionShape, metadata: AttentionMetadata, group: int) -> None:
        self._owner, self._shape, self._group = owner, shape, group
        kernels, self._dtype = (owner.compiled_fp8, FP8) if shape.fp8 else (owner.compiled, owner.dtype)
        sizes = shape.heads, shape.kv_heads, shape.head_size, shape.page_size, shape.planes
        self.planned = _native.Attention(kernels, *sizes, *map(Tensor.tolist, vars(metadata).values()))
        self._page_shape = shape.planes, shape.kv_heads, shape.page_size, shape.head_size
        self.qkv_shape = len(metadata.positions), shape.qkv_size

    def store(
        self,
        qkv: Tensor,
        pages: Tensor,
        rotary: Tensor | None = None,
        qk_norms: tuple[RMSNormParams, RMSNormParams] | None = None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """The queries stay where they are, so the result is all of `qkv`."""
        qkv, (positions, rotated) = qkv.contiguous(), (0, 0) if rotary is None else rotary.shape
        if rotated % 2 or rotated > self._shape.head_size:
            raise ValueError(f"rotary must have an even width of at most the head size, not {rotated}")
        if self._owner.recorder:
            self._owner.recorder.use_group(self._group)
        self.planned.store(
            _address("qkv", qkv, self.qkv_shape),
            *self._pages(pages),
            0 if rotary is None else _address("rotary", rotary, (positions, rotated)),
            positions,
            rotated,
            *(self._head_norm(qk_norms[0]) if qk_norms else (0, 0.0)),
            *(self._head_norm(qk_norms[1]) if qk_norms else (0, 0.0)),
            *scales,
            torch.get_num_threads(),
        )
        return qkv

    def attend(
        self,
        queries: Tensor,
        pages: Tensor,
        params: AttentionParams,
        scales: KVScales = UNSCALED,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape, recorder = self._shape, self._owner.recorder
        out = self._owner.new_result(self.qkv_shape[0], shape.heads * shape.head_size)
        if recorder:
            recorder.use_group(self._group)
        # The extension multiplies scores by the key scale and by head_size ** -0.5.
        key_scale = scales[0] * params.scale * shape.head_size**0.5 if params.scale else scales[0]
        self.planned.attend(
            _address("queries", queries, self.qkv_shape),
            *self._pages(pages),
            params.window,
            params.soft_cap,
            0 if sinks is None else _address("sinks", sinks, (shape.heads,)),
            key_scale,
            scales[1],
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def _pages(self, pages: Tensor) -> tuple[int, int]:
        count = pages.shape[0]
        return _address("pages", pages, (count, *self._page_shape), self._dtype), count

    def _head_norm(self, norm: RMSNormParams) -> tuple[int, float]:
        return _address("A head norm's weight", norm.gain, (self._shape.head_size,)), norm.eps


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
        self.compiled = _native.find_kernels(level, STORAGE_DTYPES[dtype])
        self.compiled_fp8 = _native.find_kernels(level, "float8")
        self.recorder: GraphRecorder | None = None
        self._buffers: Buffers = defaultdict(list)

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> LinearKernel:
        return self._linear(weight, None, bias, activation)

    def _linear(
        self, weight: Tensor, scales: Tensor | None, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel:
        if not activation or activation in ("silu", "gelu_tanh"):
            return NativeLinear(self, weight, scales, bias, activation)
        in_torch = partial(self.unfused, partial(activate, activation), len(weight) // (1 + is_gated(activation)))
        return ActivatedLinear(NativeLinear(self, weight, scales, bias, None), in_torch)

    def route(self, logits: Tensor, routing: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        both = self.unfused(lambda x: torch.cat(route(x, routing, correction_bias), dim=1), 2 * routing.top_k, logits)
        return both[:, : routing.top_k], both[:, routing.top_k :]

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
        return self.unfused(lambda x: x.add_(update if gate is None else update * gate.sigmoid()), x.shape[1], x)

    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> LinearKernel:
        return self._linear(values, scales, bias, activation)

    def lora(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> NativeLoRA:
        return NativeLoRA(self, inputs, outputs, slots)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        rows, size = shape = residual.shape
        out = self.new_result(rows, size)
        self.compiled.add_norm(
            _address("residual", residual, shape),
            0 if update is None else _address("update", update, shape),
            _address("The norm's weight", norm.gain, (size,)),
            norm.eps,
            rows,
            size,
            out.data_ptr(),
            torch.get_num_threads(),
        )
        return out

    def attention(self, shape: AttentionShape, metadata: AttentionMetadata, group: int = 0) -> NativeAttention:
        return NativeAttention(self, shape, metadata, group)

    def unfused(self, function: Callable[..., Tensor], outputs: int, x: Tensor, *others: Tensor) -> Tensor:
        if not self.recorder:
            return function(x, *others)
        out = self.new_result(len(x), outputs)
        self.recorder.add_python(lambda _: out.copy_(function(x, *others)))
        return out

    def new_result(self, rows: int, size: int) -> Tensor:
        if self.recorder:
            return self.recorder.new_result(rows, size)
        return torch.empty(rows, size, dtype=torch.float32, device=_CPU)

    def record(self, forward: CpuGraph, example: Tensor, attention: Sequence[AttentionKernel]) -> CpuGraph:
        try:
            with GraphRecorder(self._buffers) as self.recorder:
                embeddings, steps = self.new_result(*example.shape), self.recorder.steps
                result = forward(embeddings, attention)
        finally:
            self.recorder = None
        shapes = _qkv_shapes(attention)

        def replay(inputs: Tensor, attention: Sequence[AttentionKernel]) -> Tensor:
            if _qkv_shapes(attention) != shapes:
                raise ValueError("A CPU graph can replay only a step of the size that it recorded")
            embeddings.copy_(inputs)
            for step in steps:
                step(attention)
            return result

        return replay


def _qkv_shapes(attention: Sequence[AttentionKernel]) -> list[tuple[int, int]]:
    return [each.qkv_shape for each in attention if isinstance(each, NativeAttention)]
