// 128-bit vectors in the compiler's own notation: NEON on Arm, SSE2 on old x86. This file also says what each of the
// primitives means.
#include <cstdint>
#include <cstring>

namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 6;  // as many rows of two vectors as leave registers for the operands
using Vec = float __attribute__((vector_size(16)));
using Bits = std::uint32_t __attribute__((vector_size(16)));

Vec splat(float x) { return Vec{x, x, x, x}; }

Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }

// These two give `b` where it is NaN.
Vec larger(Vec a, Vec b) { return a > b ? a : b; }
Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

float largest_lane(Vec v) {
  v = larger(v, Vec{v[2], v[3], v[0], v[1]});
  return v[0] > v[1] ? v[0] : v[1];
}

// Lane i is the sum of the lanes of v[i].
Vec sum_each(const Vec (&v)[kLanes]) {
  const auto fold = [](Vec a, Vec b) { return Vec{a[0], a[2], b[0], b[2]} + Vec{a[1], a[3], b[1], b[3]}; };
  return fold(fold(v[0], v[1]), fold(v[2], v[3]));
}

// Reads only the first `count` lanes, and makes the others 0. `count` is in [0, kLanes].
Bits load_lanes(const void* from, int count) {
  Bits bits{};
  std::memcpy(&bits, from, count * sizeof(float));
  return bits;
}

// 2 * kLanes bytes, each sign-extended to 16 bits.
Bits extend_bytes(const void* from) {
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  std::int8_t __attribute__((vector_size(8))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return (Bits) __builtin_convertvector(bytes, Shorts);
}

// The first or the second half of the float16 values in `bits`.
template <int Half>
Vec widen_float16(Bits bits) {
  const Bits halves{bits[2 * Half], bits[2 * Half] >> 16, bits[2 * Half + 1], bits[2 * Half + 1] >> 16};
  const Bits magnitude = (halves & 0x7fff) << 13;
  const Bits not_finite = (Bits)(magnitude >= 0x0f800000) & 0x7f800000;
  return (Vec)((Bits)((Vec)magnitude * 0x1p112f) | not_finite | (halves & 0x8000) << 16);
}

}  // namespace

#include "level.h"

const baton::Level baton::kPortable = kLevel;
