"""Tries each GPU kernel on a model's own shapes and weights as they load, against plain torch.

What a card, a CUDA release and a shape allow varies. A kernel that fails or disagrees is not used, and the layer takes
a slower path. The trial also compiles a Triton kernel, which would otherwise stop every stream at its first use.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.cuda.triton_kernels.matrix_stack import MatrixStack
from baton.kernels.cuda.triton_kernels.mixed_moe import MixedTritonExperts, PartStack
from baton.kernels.cuda.triton_kernels.moe import TritonExperts
from baton.kernels.cuda.triton_kernels.quantize import quantize_rows
from baton.kernels.fp8 import BLOCK, FP8, dequantize
from baton.kernels.interface import Activation, LinearKernel, Routing
from baton.kernels.torch_backend import activate, add_terms
from baton.kernels.torch_moe import route
from baton.utils.slow_paths import report_slow_path

TOLERANCE = 0.04  # of the largest value
_DEQUANTIZED_AT_ONCE = 16 << 20  # values

Results = Iterator[tuple[Tensor, Tensor]]  # a kernel's, and plain torch's


class KernelChecks:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._verdicts: dict[str, bool] = {}

    def passes(self, what: str, results: Iterable[tuple[Tensor, Tensor]], tolerance: float = TOLERANCE) -> bool:
        """`results` must be lazy, as only the first of each `what` is tried."""
        if what not in self._verdicts:
            if fault := _fault(results, tolerance):
                report_slow_path("kernels", f"{what} take the slower path: {fault}")
            self._verdicts[what] = not fault
        return self._verdicts[what]

    def rowwise(self, inputs: int, fused: Callable[[Tensor], Tensor], plain: Callable[[Tensor], Tensor]) -> Results:
        x = 4 * self._random(3, inputs)  # so that some values reach a clamp
        yield fused(x), plain(x)

    def fp8_quantization(self, inputs: int, activation: Activation, by_block: bool) -> Results:
        """Checks the kernel that fuses an activation with FP8 quantization."""
        values, scales = quantize_rows(x := self._random(3, inputs), activation, by_block)
        yield dequantize(values, scales, torch.float32)[: len(x)], activate(activation, x.float())

    def linear(
        self, fused: LinearKernel, weight: MatrixStack, activation: Activation | None, counts: Sequence[int]
    ) -> Results:
        """Checks the layer with each number of rows in `counts`."""
        expected = _plain_linear(x := self._inputs(max(counts), weight.inputs), weight, 0)
        expected = activate(activation, expected) if activation else expected
        for rows in counts:
            yield fused(x[:rows]), expected[:rows]

    def router(
        self,
        fused: Callable[..., tuple[Tensor, Tensor]],
        experts: int,
        dtype: torch.dtype,
        routing: Routing,
        biased: bool,
    ) -> Results:
        """Compares the weights, which tied logits do not change. A model's own bias could add other ties."""
        logits, bias = (
            self._random(3, experts).to(dtype),
            torch.linspace(0, 0.3, experts, device=self._device) if biased else None,
        )
        (weights, ids), (expected, _) = fused(logits, routing, bias), route(logits, routing, bias)
        yield weights, expected
        # The ids must be those of the weights.
        scores = logits.float().softmax(1) if routing.scoring == "softmax" else logits.float().sigmoid()
        chosen = scores.gather(1, ids.long().clamp(0, experts - 1))
        yield chosen / chosen.sum(1, keepdim=True), expected / expected.sum(1, keepdim=True)

    def experts(self, fused: TritonExperts, counts: Sequence[int]) -> Results:
        """Each token takes the last expert, whose offsets are the largest, and the first or one of another rank."""
        own, x = fused.own, self._inputs(3, fused.up.inputs)
        chosen = torch.tensor(
            [[own[-1], own[0]], [own.stop, own[-1]], [own[0], own[-1]]], dtype=torch.int32, device=self._device
        )
        weights = self._random(3, 2).float().sigmoid()
        expected = torch.zeros_like(x, dtype=torch.float32)
        for number in {0, len(own) - 1}:
            hidden = activate(fused.activation, _plain_linear(x, fused.up, number))
            shares = (weights * (chosen == own[number])).sum(dim=1, keepdim=True)
            expected += shares * _plain_linear(hidden, fused.down, number)
        for rows in counts:
            yield fused(x, weights, chosen, rows), expected

    def mixed_experts(self, fused: MixedTritonExperts, counts: Sequence[int]) -> Results:
        """Each token takes the last expert of one stack."""
        tried = sorted({int(each.numbers.argmax()) for each in (*fused.up, *fused.down)})
        chosen = torch.tensor([[fused.own[each]] for each in tried], dtype=torch.int32, device=self._device)
        x = self._inputs(len(tried), max(each.outputs.stop for each in fused.down))
        hidden = [
            activate(fused.activation, _plain_parts(row[None], fused.up, n)) for row, n in zip(x, tried, strict=True)
        ]
        expected = torch.cat([_plain_parts(row, fused.down, n) for row, n in zip(hidden, tried, strict=True)])
        for rows in counts:
            yield fused(x, torch.ones_like(chosen, dtype=torch.float32), chosen, rows), expected

    def _inputs(self, rows: int, size: int) -> Tensor:
        """Values that rounding to FP8 leaves as they are: the largest of each block is 448 times a power of two."""
        x = self._random(rows, size).clamp(-3.5, 3.5).to(FP8).to(self._dtype)
        x[:, ::BLOCK] = 3.5
        return x

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=torch.Generator().manual_seed(0)).to(self._device, self._dtype)


def _plain_linear(x: Tensor, weight: MatrixStack, number: int) -> Tensor:
    step = max(1, _DEQUANTIZED_AT_ONCE // weight.inputs)
    parts = (weight.dequantize(number, torch.float32, slice(at, at + step)) for at in range(0, weight.outputs, step))
    result = torch.cat([functional.linear(x.float(), part) for part in parts], dim=1)
    return add_terms(result, None if weight.bias is None else weight.bias[number])


def _plain_parts(x: Tensor, stacks: Sequence[PartStack], expert: int) -> Tensor:
    results = []
    for weight, _, numbers, orders in sorted(stacks, key=lambda each: each.outputs.start):
        if (number := int(numbers[expert])) >= 0:
            results.append(_plain_linear(x if orders is None else x[:, orders[number]], weight, number))
    return torch.cat(results, dim=1)


def _fault(results: Iterable[tuple[Tensor, Tensor]], tolerance: float) -> str | None:
    try:
        for actual, expected in results:
            if not (actual.float() - expected.float()).abs().max() <= tolerance * expected.abs().max():
                return "the result differs from plain torch's"
    except Exception as error:  # a compiler, a driver or a kernel may raise anything
        return f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return None
