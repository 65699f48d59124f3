"""The C++ back end for CPUs. Importing this raises ImportError where the extension was not built."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from baton.kernels.cpu import _native
from baton.kernels.cpu.addresses import address
from baton.kernels.cpu.graph import Buffers, GraphRecorder
from baton.kernels.cpu.packing import STORAGE_DTYPES, pack
from baton.kernels.cpu.recurrent import NativeRecurrent
from baton.kernels.cpu.threads import thread_count
from baton.kernels.fp8 import FP8, Fp8Matrix
from baton.kernels.interface import (
    Activation,
    AttentionKernel,
    AttentionParams,
    AttentionShape,
    CpuGraph,
    Expert,
    RMSNormParams,
    Routing,
    is_gated,
)
from baton.kernels.metadata import AttentionMetadata
from baton.kernels.quantized import Matrix, QuantizedMatrix
from baton.protocol.kv_cache_spec import UNSCALED, KVScales
from baton.utils.errors import BatonError

_CPU = torch.device("cpu")


def available_levels() -> list[str]:
    """The instruction sets that this processor can run, best first."""
    return _native.levels()


class NativeLinear:
    def __init__(
        self,
        owner: "NativeKernels",
        weight: Matrix,
        bias: Tensor | None,
        activation: Activation | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._new_result = owner.new_result
        self.packed = pack(owner.level, dtype or owner.dtype, weight, bias, activation)
        self._sums, self._inputs = weight.shape
        self._outputs = self._sums // 2 if is_gated(activation) else self._sums

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._new_result(rows, self._outputs)
        self.packed.apply(
            address("x", x, (rows, self._inputs)),
            address("addend", addend, (rows, self._sums)),
            rows,
            out.data_ptr(),
            thread_count(),
        )
        return out

    def rows(self, indices: Tensor) -> Tensor:
        indices = indices.contiguous()
        count = indices.numel()
        out = self._new_result(count, self._inputs)
        self.packed.rows(address("indices", indices, (count,), torch.int64), count, out.data_ptr())
        return out


class NativeExperts:
    synchronizes = False

    def __init__(
        self, owner: "NativeKernels", experts: Iterable[Expert], local_experts: range, activation: Activation
    ) -> None:
        ups, downs = [], []
        for up, down, up_bias, down_bias in experts:
            ups.append(pack(owner.level, owner.dtype, up, up_bias, activation, batch_invariant=True))
            downs.append(pack(owner.level, owner.dtype, down, down_bias, batch_invariant=True))
            self._size = up.shape[1]
        self._new_result, self._packed = owner.new_result, _native.Experts(local_experts.start, ups, downs)
        self.nbytes = sum(each.nbytes for each in ups + downs)

    def __call__(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        x = x.contiguous()
        rows, top_k = choices = topk_ids.shape
        out = self._new_result(rows, self._size)
        self._packed.apply(
            address("x", x, (rows, self._size)),
            address("topk_weights", topk_weights, choices),
            address("topk_ids", topk_ids, choices, torch.int32),
            rows,
            top_k,
            out.data_ptr(),
            thread_count(),
        )
        return out


class NativeLoRA:
    def __init__(self, owner: "NativeKernels", inputs: int, outputs: Sequence[int], slots: int) -> None:
        self._owner, self._inputs, self._outputs = owner, inputs, sum(outputs)
        self._slots = _native.LoRA(inputs, list(outputs), slots)

    def load(self, slot: int, pairs: Sequence[tuple[Tensor, Tensor] | None]) -> None:
        self._slots.clear(slot)
        for part, pair in enumerate(pairs):
            if pair:
                # csrc/lora.cpp holds the scratch memory that decompressing would need.
                down, up = (pack(self._owner.level, self._owner.dtype, it, compress=False) for it in pair)
                self._slots.load(slot, part, down, up)

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        x = x.contiguous()
        rows = x.shape[0]
        out = self._owner.new_result(rows, self._outputs)
        addresses = address("x", x, (rows, self._inputs)), address("slots", slots, (rows,), torch.int32)
        self._slots.apply(*addresses, rows, out.data_ptr(), thread_count())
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
            address("qkv", qkv, self.qkv_shape),
            *self._pages(pages),
            address("rotary", rotary, (positions, rotated)),
            positions,
            rotated,
            *(self._head_norm(qk_norms[0]) if qk_norms else (0, 0.0)),
            *(self._head_norm(qk_norms[1]) if qk_norms else (0, 0.0)),
            *scales,
            thread_count(),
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
            address("queries", queries, self.qkv_shape),
            *self._pages(pages),
            params.window,
            params.soft_cap,
            address("sinks", sinks, (shape.heads,)),
            key_scale,
            scales[1],
            out.data_ptr(),
            thread_count(),
        )
        return out

    def _pages(self, pages: Tensor) -> tuple[int, int]:
        count = pages.shape[0]
        return address("pages", pages, (count, *self._page_shape), self._dtype), count

    def _head_norm(self, norm: RMSNormParams) -> tuple[int, float]:
        return address("A head norm's weight", norm.gain, (self._shape.head_size,)), norm.eps


class NativeKernels:
    """Runs on `thread_count()` threads. `level` is "auto" or one of `available_levels()`."""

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
        self.level, self.dtype = level, dtype
        self.compiled = _native.find_kernels(level, STORAGE_DTYPES[dtype])
        self.compiled_fp8 = _native.find_kernels(level, "float8")
        self.recorder: GraphRecorder | None = None
        self._buffers: Buffers = defaultdict(list)

    def linear(self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None) -> NativeLinear:
        return NativeLinear(self, weight, bias, activation)

    def float32_linear(self, weight: Tensor, bias: Tensor | None = None) -> NativeLinear:
        return NativeLinear(self, weight, bias, None, torch.float32)

    def fp8_linear(
        self, values: Tensor, scales: Tensor, bias: Tensor | None, activation: Activation | None
    ) -> NativeLinear:
        return NativeLinear(self, Fp8Matrix(values, scales), bias, activation)

    def quantized_linear(
        self, weight: QuantizedMatrix, bias: Tensor | None, activation: Activation | None
    ) -> NativeLinear:
        return NativeLinear(self, weight, bias, activation)

    def fused_experts(self, experts: Iterable[Expert], local_experts: range, activation: Activation) -> NativeExperts:
        return NativeExperts(self, experts, local_experts, activation)

    def route(self, logits: Tensor, routing: Routing, correction_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows, experts = shape = logits.shape
        topk_weights, topk_ids = (
            self.new_result(rows, routing.top_k),
            self.new_result(rows, routing.top_k).view(torch.int32),
        )
        _native.route(
            address("logits", logits, shape),
            address("correction_bias", correction_bias, (experts,)),
            rows,
            experts,
            routing.top_k,
            routing.scoring == "sigmoid",
            routing.normalize,
            routing.scale,
            routing.groups,
            routing.top_groups,
            topk_weights.data_ptr(),
            topk_ids.data_ptr(),
            thread_count(),
        )
        return topk_weights, topk_ids

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor | None = None) -> Tensor:
        rows, size = shape = x.shape
        addresses = address("x", x, shape), address("update", update, shape), address("gate", gate, (rows, 1))
        _native.add_gated(*addresses, rows, size, thread_count())
        return x

    def mul_sigmoid(self, x: Tensor, gate: Tensor) -> Tensor:
        rows, size = shape = x.shape
        addresses = address("x", x, shape), address("gate", gate, shape)
        self.compiled.mul_sigmoid(*addresses, rows, size, thread_count())
        return x

    def recurrent(self, max_tokens: int) -> NativeRecurrent:
        return NativeRecurrent(self.compiled, self.new_result)

    def lora(self, inputs: int, outputs: Sequence[int], slots: int, rank: int) -> NativeLoRA:
        return NativeLoRA(self, inputs, outputs, slots)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: RMSNormParams) -> Tensor:
        rows, size = shape = residual.shape
        out = self.new_result(rows, size)
        self.compiled.add_norm(
            address("residual", residual, shape),
            address("update", update, shape),
            norm.update_scale,
            address("The norm's weight", norm.gain, (size,)),
            norm.eps,
            rows,
            size,
            out.data_ptr(),
            thread_count(),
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
