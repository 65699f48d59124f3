"""torch's FP8 and grouped GEMMs, for GPUs.

Which of them a card, a CUDA release and a shape allow varies. So each is tried on every shape that a model has, and
used only if it agrees with plain torch. Otherwise plain torch computes the layer, more slowly.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.fp8 import BLOCK, FP8_MAX, dequantize, quantize
from baton.kernels.torch_backend import activate, add_terms
from baton.kernels.torch_moe import apply_in_runs

log = logging.getLogger(__name__)

_TOLERANCE = 0.1  # of the largest value. Rounding the inputs to FP8 costs about a third of that.
_TRIED_ROWS = 1, 21
_ROW_MULTIPLE = 4  # that cuBLAS wants of a GEMM with scales by block
_GROUPING_CARDS = 9, 10  # on the others, torch reads the rows' counts back and loops


class Fp8Linear:
    """Its inputs are rounded to FP8 as well, with a scale for each row, or for each block of one."""

    def __init__(self, values: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._values, self._scales, self._bias, self._dtype = values, scales.t().contiguous(), bias, dtype

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        rows, blocks = len(x), len(self._scales)
        if blocks > 1:
            x = functional.pad(x, (0, 0, 0, -rows % _ROW_MULTIPLE))
        parts = x.unflatten(1, (blocks, BLOCK if blocks > 1 else -1))
        scales = parts.abs().amax(2, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
        by_row = scales[:, :, 0].t().contiguous().t() if blocks > 1 else scales[:, 0]
        inputs = quantize(parts, scales).flatten(1)
        result = torch._scaled_mm(inputs, self._values.t(), by_row, self._scales, out_dtype=self._dtype)[:rows]
        return add_terms(result, self._bias, addend)

    def rows(self, indices: Tensor) -> Tensor:
        return dequantize(self._values[indices], self._scales.t()[indices], self._dtype)


class GroupedExperts:
    def __init__(self, experts: Sequence[tuple[Tensor, Tensor]], own: range, device: torch.device) -> None:
        self._own = own
        self.synchronizes = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in _GROUPING_CARDS
        gate_ups, downs = (each.new_empty(len(experts), *each.shape, device=device) for each in experts[0])
        for number, expert in enumerate(experts):
            gate_ups[number], downs[number] = expert
        self._gate_ups, self._downs = gate_ups.transpose(1, 2), downs.transpose(1, 2)

    def __call__(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return apply_in_runs(self._runs, self._own, x, weights, chosen)

    def _runs(self, x: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(activate("silu", torch._grouped_mm(x, self._gate_ups, ends)), self._downs, ends)


class KernelChecks:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._verdicts: dict[str, bool] = {}

    def passes(
        self, what: str, inputs: int, fused: Callable[[Tensor], Tensor], reference: Callable[[Tensor], Tensor]
    ) -> bool:
        """Only the first of each `what` is tried."""
        if what not in self._verdicts:
            if fault := self._fault(inputs, fused, reference):
                log.warning("%s take the slower path: %s", what, fault)
            self._verdicts[what] = not fault
        return self._verdicts[what]

    def _fault(
        self, inputs: int, fused: Callable[[Tensor], Tensor], reference: Callable[[Tensor], Tensor]
    ) -> str | None:
        generator = torch.Generator().manual_seed(0)
        for rows in _TRIED_ROWS:
            x = torch.randn(rows, inputs, generator=generator).to(self._device, self._dtype)
            try:
                actual = fused(x).float()
            except (RuntimeError, ValueError) as error:
                return str(error).partition("\n")[0]
            expected = reference(x).float()
            if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                return "the result differs from plain torch's"
        return None
