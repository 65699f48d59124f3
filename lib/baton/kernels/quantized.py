"""The one form in memory of integer and 4-bit float weights, whichever library saved them."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from baton.kernels.fp8 import Fp8Matrix

Element = Literal["int8", "int4", "fp4"]
DEFAULT_ZEROS: dict[Element, int] = {"int8": 128, "int4": 8, "fp4": 0}
GROUP_MULTIPLE = 16
ALL = slice(None)


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight[o, i] = (value(codes[o, i]) - zeros[o, g]) * scales[o, g] * row_scales[o], with g = i // group_size.

    An integer code is unsigned, and is its own value. An fp4 code is E2M1, with the sign in bit 3.
    """

    element: Element
    codes: Tensor  # uint8 [outputs, inputs], or [outputs, inputs // 2] with the even input in the low nibble
    scales: Tensor  # [outputs, groups], in float32, bfloat16, float16, float8_e4m3fn, or uint8 for 2 ** (scale - 127)
    group_size: int  # It divides the inputs, and is either all of them or a multiple of GROUP_MULTIPLE.
    zeros: Tensor | None = None  # uint8 [outputs, groups]. None stands for DEFAULT_ZEROS. fp4 has none.
    row_scales: Tensor | None = None  # float32 [outputs]: NVFP4's global scale, by row since fused matrices differ
    int16_activations: bool = (
        False  # A kernel that quantizes activations must keep about 16 bits of them. For int8 only.
    )

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.scales.shape[1] * self.group_size])

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.codes, self.scales, self.zeros, self.row_scales) if each is not None)

    def to(self, device: torch.device) -> Self:
        """A copy, which keeps no file mapped."""
        zeros, row_scales = (None if it is None else it.to(device, copy=True) for it in (self.zeros, self.row_scales))
        codes, scales = self.codes.to(device, copy=True), self.scales.to(device, copy=True)
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)

    def dequantize(self, dtype: torch.dtype, rows: Tensor | slice = ALL) -> Tensor:
        codes = self.codes[rows] if self.element == "int8" else unpack_nibbles(self.codes[rows])
        values: Tensor = (decode_e2m1(codes) if self.element == "fp4" else codes.float()).unflatten(
            1, (-1, self.group_size)
        )
        values -= DEFAULT_ZEROS[self.element] if self.zeros is None else self.zeros[rows][:, :, None]
        scales = decode_scales(self.scales[rows])
        if self.row_scales is not None:
            scales = scales * self.row_scales[rows][:, None]
        return values.mul_(scales[:, :, None]).flatten(1).to(dtype)


Matrix = Tensor | Fp8Matrix | QuantizedMatrix
"""A weight of [outputs, inputs], in a form that kernels take. Its tensors are contiguous, unless it is a Tensor."""


def unpack_nibbles(packed: Tensor) -> Tensor:
    """uint8 [..., n] to [..., 2 * n], with each byte's low nibble first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def decode_e2m1(codes: Tensor) -> Tensor:
    """To float32. Moved into a float16, the bits give the value times 2 ** -14, subnormals included."""
    bits = codes.to(torch.int16)
    return (((bits & 7) << 9) | ((bits & 8) << 12)).view(torch.float16).float().mul_(2.0**14)


def decode_scales(scales: Tensor) -> Tensor:
    """To float32."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
