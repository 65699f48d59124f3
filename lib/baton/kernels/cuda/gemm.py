"""torch's scaled and grouped products, for GPUs.

Which of them a card, a CUDA release and a shape allow varies. So each is tried on every shape that a model has, and
used only if it agrees with plain torch. Otherwise that computes the layer, more slowly.
"""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from baton.kernels.interface import Expert
from baton.kernels.torch_backend import TorchLinear, silu_and_mul
from baton.quantization.fp8 import BLOCK, FP8, FP8_MAX, Fp8Weight, quantize_kv

log = logging.getLogger(__name__)

_TOLERANCE = 0.1  # of the largest value. Rounding the inputs to FP8 costs about a third of that.
_TRIED_ROWS = 1, 21
_ROW_MULTIPLE = 4  # that cuBLAS wants of a product with scales by block
_GROUPING_CARDS = 9, 10  # on the others, torch reads the rows' counts back and loops


class ScaledLinear(TorchLinear):
    """Its inputs are rounded to FP8 as well, with a scale for each row, or for each block of one."""

    def __init__(self, weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, dtype)
        self._columns, self._scales = weight.values.t(), weight.scales.t().contiguous()

    def _multiply(self, x: Tensor) -> Tensor:
        rows, blocks = len(x), len(self._scales)
        if blocks > 1:
            x = functional.pad(x, (0, 0, 0, -rows % _ROW_MULTIPLE))
        parts = x.unflatten(1, (blocks, BLOCK if blocks > 1 else -1))
        scales = parts.abs().amax(2, keepdim=True).float().clamp_(min=1e-12) / FP8_MAX
        by_row = scales[:, :, 0].t().contiguous().t() if blocks > 1 else scales[:, 0]
        inputs = quantize_kv(parts, scales, FP8).flatten(1)
        result = torch._scaled_mm(inputs, self._columns, by_row, self._scales, out_dtype=self._dtype)[:rows]
        return result if self._bias is None else result.add_(self._bias)


class GroupedExperts:
    def __init__(self, experts: Sequence[tuple[Tensor, Tensor, Tensor]], device: torch.device) -> None:
        self.waits = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in _GROUPING_CARDS
        inner, hidden = (gate := experts[0][0]).shape
        both = gate.new_empty(len(experts), 2, inner, hidden, device=device)
        downs = gate.new_empty(len(experts), hidden, inner, device=device)
        for number, expert in enumerate(experts):
            both[number, 0], both[number, 1], downs[number] = expert
        self._both, self._downs = both.flatten(1, 2).transpose(1, 2), downs.transpose(1, 2)

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(silu_and_mul(torch._grouped_mm(x, self._both, ends)), self._downs, ends)


def unscaled(experts: Sequence[Expert]) -> list[tuple[Tensor, Tensor, Tensor]] | None:
    plain = [
        (a, b, c) for a, b, c in experts if isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(c, Tensor)
    ]
    return plain if len(plain) == len(experts) else None


class KernelChecks:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._verdicts: dict[str, bool] = {}

    def passes(
        self, what: str, inputs: int, fast: Callable[[Tensor], Tensor], sure: Callable[[Tensor], Tensor]
    ) -> bool:
        """Only the first of each `what` is tried."""
        if what not in self._verdicts:
            if fault := self._fault(inputs, fast, sure):
                log.warning("%s take the slower path: %s", what, fault)
            self._verdicts[what] = not fault
        return self._verdicts[what]

    def _fault(self, inputs: int, fast: Callable[[Tensor], Tensor], sure: Callable[[Tensor], Tensor]) -> str | None:
        generator = torch.Generator().manual_seed(0)
        for rows in _TRIED_ROWS:
            x = torch.randn(rows, inputs, generator=generator).to(self._device, self._dtype)
            try:
                actual = fast(x).float()
            except (RuntimeError, ValueError) as error:
                return str(error).partition("\n")[0]
            expected = sure(x).float()
            if not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max():
                return "torch's own product gives another result"
        return None
