"""Small floating-point formats, as bytes. Triton has no FP4 type, and no FP8 type on cards before sm_89."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from baton.kernels.fp8 import FP8


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """To float32. The codes of NaN give NaN or 480, depending on the card."""
    if cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:  # Moved into a float16, the bits give the value times 2 ** -8, subnormals included.
        bits = codes.to(tl.uint16)
        values = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def decode_e2m1_pairs(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[..., n] bytes to [..., 2 * n] 16-bit floats. Moved into one, the bits give the value times a power of two."""
    BF16: tl.constexpr = tl.bfloat16 == DTYPE
    SHIFT: tl.constexpr = 6 if BF16 else 9
    both = codes.to(tl.uint32) * 0x1001
    bits = ((both << SHIFT) & (0x00070007 << SHIFT)) | ((both << 12) & 0x80008000)
    return _halves(bits, DTYPE) * tl.full((), 2.0**126 if BF16 else 2.0**14, tl.float32).to(DTYPE)


@triton.jit
def decode_int4_pairs(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Likewise, to a quarter of each code. The bits are so small that no 16-bit factor gives more."""
    BF16: tl.constexpr = tl.bfloat16 == DTYPE
    bits = ((codes.to(tl.uint32) * 0x1001) & 0x000F000F) << (4 if BF16 else 7)
    return _halves(bits, DTYPE) * tl.full((), 2.0**127 if BF16 else 2.0**15, tl.float32).to(DTYPE)


@triton.jit
def _halves(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.interleave(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def decode_e8m0(codes: tl.tensor) -> tl.tensor:
    """The byte is a float32's exponent. The smallest, 2 ** -127, becomes 0."""
    return (codes.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def decode_integer(codes: tl.tensor) -> tl.tensor:
    """The code plus 2 ** 23, which cancels in a difference of two. An OR is faster than a conversion."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """From float32, to the nearest value and on a tie to the even one. What is too large becomes 448."""
    if cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Subnormals are multiples of 2 ** -9, and so are the float32s from 2 ** 14 on. So the addition rounds.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return codes


def as_bytes(tensor: Tensor) -> Tensor:
    """An FP8 tensor as the codes that the functions above take. Any other is returned as it is."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor
