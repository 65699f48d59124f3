"""A small case that shows whether a back end computes what plain torch does, on this machine and for this shape."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from baton.kernels.fp8 import FP8, dequantize
from baton.kernels.interface import (
    Activation,
    AttentionKernel,
    AttentionShape,
    ClampedSwiGLU,
    Expert,
    Kernels,
    RMSNormParams,
    Routing,
    SupportsCudaGraphs,
    SupportsFp8,
    SupportsFusedExperts,
)
from baton.kernels.metadata import attention_metadata
from baton.kernels.quantized import Element, QuantizedMatrix
from baton.kernels.recurrent import (
    NO_SLOT,
    RecurrentInputs,
    RecurrentKernel,
    RecurrentParams,
    RecurrentShape,
    StateMetadata,
    SupportsRecurrent,
    TorchRecurrent,
)
from baton.kernels.torch_backend import TorchKernels
from baton.kernels.torch_moe import LoopedExperts
from baton.protocol.kv_cache_spec import UNSCALED

_INPUTS, _OUTPUTS, _WINDOW = 128, 72, 5
# Each step's (start, tokens) of three sequences: prefill, extend beside decode, decode alone.
_STEPS = [(0, 35), (0, 3), (0, 1)], [(35, 14), (3, 1), (1, 2)], [(49, 1), (4, 1), (3, 1)]
_LONGEST, _GRAPH_ROWS = 50, 40
# Each step's sequences, as their source slot and each token's target slot: prompts, and then drafts beside decode.
_STATE_STEPS = [(NO_SLOT, [NO_SLOT] * 34 + [0]), (NO_SLOT, [1])], [(0, [0, 2]), (1, [1])]
_QUANTIZED: list[tuple[Element, int]] = [("int8", 128), ("int4", 64), ("int4", 32), ("fp4", 32), ("fp4", 16)]
_STATE_TOKENS, _STATE_SLOTS = 36, 3
_FP8_TOLERANCE = 0.15  # a value that is near a tie may be rounded to the next, an eighth further


class KernelMismatchError(Exception):
    """A back end's result differs from plain torch's by more than rounding."""


@torch.inference_mode()
def check_kernels(kernels: Kernels, dtype: torch.dtype, shape: AttentionShape) -> None:
    """Raises KernelMismatchError, naming the operation."""
    # The model's own window would be wider than the case.
    shape = replace(shape, params=frozenset(each._replace(window=each.window and _WINDOW) for each in shape.params))
    reference = _Case(TorchKernels(torch.device("cpu"), torch.float32), dtype)
    case = _Case(kernels, dtype)
    _compare(reference.run(shape), case.run(shape), dtype)
    if not isinstance(kernels, TorchKernels):  # On a GPU each of a model's own shapes is checked as it loads.
        _compare(reference.experts(), case.experts(), dtype)


@torch.inference_mode()
def check_recurrent(kernels: Kernels, shape: RecurrentShape, groups: int, delta: bool) -> None:
    """Likewise, for the fused kernel of the gated delta net, or else of Mamba-2."""
    assert isinstance(kernels, SupportsRecurrent)
    dtype, plain = kernels.activation_dtype, TorchKernels(torch.device("cpu"), torch.float32)
    expected = _Case(plain, dtype).recurrent(TorchRecurrent(plain), shape, groups, delta)
    _compare(expected, _Case(kernels, dtype).recurrent(kernels.recurrent(_STATE_TOKENS), shape, groups, delta), dtype)


def _compare(plain: Iterator[tuple[str, Tensor]], fused: Iterator[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    # Of the largest value. A back end may round its activations to the storage dtype.
    tolerance = 1e-3 if dtype == torch.float32 else 4e-2
    for (operation, expected), (_, actual) in zip(plain, fused, strict=True):
        if actual.shape != expected.shape:
            raise KernelMismatchError(f"{operation} has the shape {list(actual.shape)}, not {list(expected.shape)}")
        error = float((actual.cpu().float() - expected.float()).abs().max() / expected.abs().max())
        if not error <= (_FP8_TOLERANCE if "FP8" in operation else tolerance):  # NaN fails too
            raise KernelMismatchError(f"{operation} differs from plain torch by {error:.2g} of its largest value")


class _Case:
    """Gives every back end the same inputs."""

    def __init__(self, kernels: Kernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels, dtype
        self._generator = torch.Generator().manual_seed(0)

    def run(self, shape: AttentionShape) -> Iterator[tuple[str, Tensor]]:
        yield from self._layers()
        size = shape.head_size
        yield from self._attention(shape, 0 if shape.planes == 1 else size, None, False)  # MLA rotates its keys itself.
        yield from self._attention(shape, size // 4 * 2, (self._norm(size), self._norm(size, plus_one=True)), True)

    def recurrent(
        self, kernel: RecurrentKernel, shape: RecurrentShape, groups: int, delta: bool
    ) -> Iterator[tuple[str, Tensor]]:
        device, values = self._kernels.device, shape.heads * shape.value_size
        sizes = (shape.conv_size, shape.channels), (shape.channels,), *[(shape.heads,)] * 3, (values,)
        conv, bias, log_rate, dt_bias, skip, norm = (
            self._stored(groups, *it).to(device, torch.float32) for it in sizes
        )
        params = RecurrentParams(shape, conv / 2, bias, log_rate.exp() / 8, dt_bias, skip * (not delta), norm, 1e-5)
        states = torch.full((_STATE_SLOTS, groups, shape.state_size), torch.nan, device=device)
        for name, step in zip(["prefill", "decode"], _STATE_STEPS, strict=True):
            sources, targets = zip(*step, strict=True)
            arrays = [0, *accumulate(map(len, targets))], sources, [slot for each in targets for slot in each]
            kernel.plan(StateMetadata(*(torch.tensor(each, dtype=torch.int32) for each in arrays)))
            widths = shape.key_size, shape.key_size, values, values, shape.heads, shape.heads
            q, k, v, gate, dt, beta = (self._active(len(arrays[2]), groups, width) for width in widths)
            inputs = RecurrentInputs(q, k, v, gate, dt, beta if delta else None)
            yield f"the recurrent layer in {name}", kernel(inputs, params, states)
            for part, stored in zip(["state", "convolution's history"], shape.split(states.nan_to_num()), strict=True):
                yield f"the {part} written in {name}", stored

    def experts(self) -> Iterator[tuple[str, Tensor]]:
        """Each has a quantized matrix and a plain one."""
        kernels, activation, own = self._kernels, ClampedSwiGLU(1.702, 7.0), range(1, 3)
        for element, size in _QUANTIZED:
            ups = [self._quantized(element, size) for _ in own]
            downs = self._stored(len(own), _INPUTS, _OUTPUTS // 2)
            experts = map(Expert, ups, downs)
            kernel = isinstance(kernels, SupportsFusedExperts) and kernels.fused_experts(experts, own, activation)
            if not kernel:
                pairs = zip((up.dequantize(torch.float32) for up in ups), downs, strict=True)
                linears = [(kernels.linear(up, None, activation), kernels.linear(down)) for up, down in pairs]
                kernel = LoopedExperts(kernels, linears, own)
            for rows in 1, 21:
                choices = kernels.route(self._active(rows, 3), Routing(2))
                yield f"experts in {element}", kernel(self._active(rows, _INPUTS), *choices)

    def _quantized(self, element: Element, group_size: int) -> QuantizedMatrix:
        width, spread = (_INPUTS, 800) if element == "int8" else (_INPUTS // 2, 50)
        codes = torch.randint(256, (_OUTPUTS, width), generator=self._generator, dtype=torch.uint8)
        return QuantizedMatrix(element, codes, self._stored(_OUTPUTS, _INPUTS // group_size) / spread, group_size)

    def _layers(self) -> Iterator[tuple[str, Tensor]]:
        kernels = self._kernels
        first, second = self._stored(2, _OUTPUTS, _INPUTS) / 8
        linear, biased = kernels.linear(first), kernels.linear(second, self._stored(_OUTPUTS))
        activations: list[Activation] = ["silu", "gelu_tanh"]
        gated, gelu = (kernels.linear(torch.cat([first, second]), self._stored(2 * _OUTPUTS), it) for it in activations)
        yield "embedding", linear.rows(torch.tensor([_OUTPUTS - 1, 0, 17], device=kernels.device))
        # On a GPU each of a model's own FP8 shapes is checked as it loads, and a card without FP8 is no fault.
        fp8 = first.to(FP8), self._stored(_OUTPUTS, 1).float()
        scaled = kernels.linear(dequantize(*fp8, self._dtype))
        if isinstance(kernels, SupportsFp8) and not isinstance(kernels, TorchKernels):
            scaled = kernels.fp8_linear(*fp8, None, None) or scaled
        lora = kernels.lora(_INPUTS, [_OUTPUTS, _OUTPUTS], slots=2, rank=8)
        lora.load(1, [None, (first[:4].to(kernels.device), second[:, :4].to(kernels.device))])
        for rows in 1, 21:
            x, slots = self._active(rows, _INPUTS), 1 - torch.arange(rows, dtype=torch.int32, device=kernels.device) % 3
            yield "linear", linear(self._active(rows, _INPUTS))
            yield "linear with a bias", biased(self._active(rows, _INPUTS))
            yield "gated linear", gated(self._active(rows, _INPUTS))
            yield "gated linear with an adapter", gated(x, lora(x, slots))
            yield "gated linear with GELU", gelu(x)
            yield "linear in FP8", scaled(x)
            residual, norm = self._active(rows, _INPUTS), self._norm(_INPUTS)
            yield "norm", kernels.add_norm(residual, None, norm)
            yield "add and norm", kernels.add_norm(residual, self._active(rows, _INPUTS), norm)
            yield "residual", residual
            halving = RMSNormParams(norm.weight, norm.eps, update_scale=0.5)
            yield "scaled add and norm", kernels.add_norm(residual, x.clone(), halving)
            yield "add and norm by 1 + weight", kernels.add_norm(residual, x, self._norm(_INPUTS, plus_one=True))

    def _attention(
        self, shape: AttentionShape, rotated: int, qk_norms: tuple[RMSNormParams, RMSNormParams] | None, graph: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """With `graph`, it takes the attention that CUDA graphs hold, if the back end has that."""
        device, size = self._kernels.device, shape.page_size
        tables = torch.randperm(3 * -(-_LONGEST // size), generator=self._generator).view(3, -1)
        page_shape = shape.planes, shape.kv_heads, size, shape.head_size
        dtype, scales, form = (
            (FP8, (0.25, 0.25 * shape.planes), ", in FP8") if shape.fp8 else (self._dtype, UNSCALED, "")
        )
        pages = torch.full((tables.numel(), *page_shape), torch.nan, device=device).to(dtype)
        angles = self._stored(_LONGEST, rotated // 2).float()
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1).to(device) if rotated else None
        for name, step in zip(["prefill", "extend", "decode"], _STEPS, strict=True):
            starts, counts = zip(*step, strict=True)
            own = [table[: -(-sum(each) // size)].tolist() for table, each in zip(tables, step, strict=True)]
            metadata, tokens = attention_metadata(starts, counts, own, size), sum(counts)
            attention: AttentionKernel
            if graph and isinstance(self._kernels, SupportsCudaGraphs):
                (fixed,), rows = self._kernels.fixed_attention(shape, [_GRAPH_ROWS], tables.numel()), _GRAPH_ROWS
                fixed.plan(metadata)
                attention = fixed
            else:
                attention, rows = self._kernels.attention(shape, metadata), tokens
            for params in sorted(shape.params, key=str):
                sinks = self._active(shape.heads) if params.sinks else None
                queries = attention.store(
                    self._active(_GRAPH_ROWS, shape.qkv_size)[:rows], pages, rotary, qk_norms, scales
                )
                yield f"the KV written in {name}{form}", pages.float().nan_to_num()
                by_head = attention.attend(queries, pages, params, scales, sinks).unflatten(1, (shape.heads, -1))
                yield f"attention in {name}{form}", by_head[:tokens, :, : params.value_size or None]

    def _stored(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self._dtype)

    def _active(self, *size: int) -> Tensor:
        return self._stored(*size).to(self._kernels.device, self._kernels.activation_dtype)

    def _norm(self, size: int, plus_one: bool = False) -> RMSNormParams:
        return RMSNormParams(self._active(size), 1e-5, plus_one)
