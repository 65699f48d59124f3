// What all kernels share: the storage types, and arithmetic built on an instruction set's primitives.
#pragma once

#include <cstring>

#include "jobs.h"
#include "memory.h"
#include "threads.h"

#define BATON_INLINE __attribute__((always_inline))

namespace baton {
namespace {

constexpr int kWidth = 2 * kLanes;
constexpr int kCacheLine = 64;
constexpr float kLog2E = 1.44269504089f;
constexpr float kInfinity = __builtin_inff();

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
enum class Float8 : std::int8_t {};  // E4M3, with no infinity

template <class T>
constexpr bool kIsBfloat16 = false;
template <>
constexpr bool kIsBfloat16<Bfloat16> = true;

template <class T>
constexpr bool kIsFloat8 = sizeof(T) == 1;

// A Float8 is widened as the Float16 that has its bits. That is this much too small, which its scale makes up for.
template <class T>
constexpr float kUnit = kIsFloat8<T> ? 256 : 1;

// From pairs of Float8, each sign-extended to 16 bits.
inline Bits to_float16(Bits extended) { return extended << 7 & 0xbf80bf80; }

// A Float8 in bits 20 to 27, sign-extended, as the float that has its bits. That is kShiftedUnit squared too small,
// and its subnormals stay subnormal. One factor is made up for before a product, and the other after.
inline Vec shifted_float8(Bits bits) { return (Vec)(bits & 0x87f00000); }
constexpr float kShiftedUnit = 0x1p60f;

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float x) { return x; }
inline float widen(Bfloat16 x) { return bit_cast<float>(std::uint32_t(x) << 16); }
inline float widen(Float16 x) { return widen_float16<0>(Bits{std::uint32_t(x)})[0]; }
inline float widen(Float8 x) { return widen_float16<0>(to_float16(Bits{std::uint32_t(x)}))[0]; }

// To the nearest value of T, ties to even.
template <class T>
T narrow(float x) {
  const auto bits = bit_cast<std::uint32_t>(x), magnitude = bits & 0x7fffffff;
  const auto drop = [](std::uint32_t n, int count) {
    return (n + (1u << (count - 1)) - 1 + (n >> count & 1)) >> count;
  };
  if constexpr (sizeof(T) == sizeof(float)) {
    return x;
  } else if constexpr (kIsBfloat16<T>) {
    return T(magnitude > 0x7f800000 ? 0x7fc0 : drop(bits, 16));
  } else if constexpr (kIsFloat8<T>) {
    const std::uint32_t sign = bits >> 24 & 0x80;
    if (magnitude >= 0x43e00000) return T(sign | 0x7e);  // 448 is the largest
    if (magnitude >= 0x3c800000) return T(sign | drop(magnitude - 0x3c000000, 20));
    return T(sign | (bit_cast<std::uint32_t>(__builtin_fabsf(x) + 0x1p14f) & 0xf));  // as for float16, below
  } else {
    const std::uint32_t sign = bits >> 16 & 0x8000;
    if (magnitude >= 0x47800000) return T(sign | (magnitude > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (magnitude >= 0x38800000) return T(sign | drop(magnitude - 0x38000000, 13));
    // The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
    return T(sign | (bit_cast<std::uint32_t>(__builtin_fabsf(x) + 0.5f) & 0x7ff));
  }
}

// kWidth values.
struct Wide {
  Vec first, second;
};

inline Wide operator*(Wide a, Wide b) { return {a.first * b.first, a.second * b.second}; }
inline Wide operator+(Wide a, Wide b) { return {a.first + b.first, a.second + b.second}; }
inline Wide twice(Vec v) { return {v, v}; }

inline Wide multiply_add(Wide a, Wide b, Wide sum) {
  return {::multiply_add(a.first, b.first, sum.first), ::multiply_add(a.second, b.second, sum.second)};
}
using ::multiply_add;

inline Vec load(const void* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

inline void save(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// These two touch no more than `count` lanes, which may be any number.
inline Vec load(const void* from, Index count) {
  return count >= kLanes ? load(from) : (Vec)load_lanes(from, max(count, 0));
}

inline void save(float* to, Vec v, Index count) {
  if (count >= kLanes) return save(to, v);
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

BATON_INLINE inline void save(float* to, Wide wide, Index count = kWidth) {
  save(to, wide.first, count);
  save(to + kLanes, wide.second, count - kLanes);
}

// kWidth stored values, or `count` of them and then zeros; an odd count is for float only. Widening bfloat16 is
// cheapest when it parts them: the even values go to `first`, and the odd to `second`.
template <class T>
BATON_INLINE inline Wide load_wide(const T* from, Index count = kWidth) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return {load(from, count), load(from + kLanes, count - kLanes)};
  } else if constexpr (kIsBfloat16<T>) {
    const Bits bits = (Bits)load(from, count / 2);
    return {(Vec)(bits << 16), (Vec)(bits & 0xffff0000)};
  } else if constexpr (kIsFloat8<T>) {
    T padded[kWidth] = {};
    if (count < kWidth) from = static_cast<const T*>(std::memcpy(padded, from, max(count, 0)));
    const Bits bits = to_float16(extend_bytes(from));
    return {widen_float16<0>(bits), widen_float16<1>(bits)};
  } else {
    const Bits bits = (Bits)load(from, count / 2);
    return {widen_float16<0>(bits), widen_float16<1>(bits)};
  }
}

// kWidth Float8 values, deinterleaved. On Zen 3 this is much faster than going through float16.
BATON_INLINE inline Wide load_shifted(const void* from) {
  const Bits pairs = extend_bytes(from);
  return {shifted_float8(pairs << 20), shifted_float8(pairs << 4)};
}

// Where to store a value so that it comes to this lane of a Wide, when values are deinterleaved as bfloat16 are.
constexpr Index deinterleaved(Index lane) { return lane % kLanes * 2 + lane / kLanes; }

// Calls body(first, width) over [0, size). All but a ragged last call have the constant width kWidth.
template <class Body>
BATON_INLINE inline void for_each_stretch(Index size, const Body& body) {
  Index first = 0;
  for (; first + kWidth <= size; first += kWidth) body(first, kWidth);
  if (first < size) body(first, size - first);
}

template <class T>
BATON_INLINE inline void prefetch(const T* from, Index count) {
  for (Index i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(from + i);
}

// Reorders floats as `load_wide` would if they were stored as T.
template <class T>
BATON_INLINE inline Wide to_stored_order(Wide wide) {
  if constexpr (!kIsBfloat16<T>) return wide;
  float plain[kWidth], deinterleaved[kWidth];
  save(plain, wide);
  for (int i = 0; i < kLanes; ++i) deinterleaved[i] = plain[2 * i], deinterleaved[kLanes + i] = plain[2 * i + 1];
  return load_wide(deinterleaved);
}

template <class T>
BATON_INLINE inline Wide from_stored_order(Wide wide) {
  if constexpr (!kIsBfloat16<T>) return wide;
  float plain[kWidth], deinterleaved[kWidth];
  save(deinterleaved, wide);
  for (int i = 0; i < kLanes; ++i) plain[2 * i] = deinterleaved[i], plain[2 * i + 1] = deinterleaved[kLanes + i];
  return load_wide(plain);
}

inline float sum_lanes(Vec v) {
  float sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// 2^x for x up to 127, to about 2e-7. It is exactly 0 from -127 down.
inline Vec exp2(Vec x) {
  x = larger(splat(-127), x);
  // The sum has no bits for a fraction, so its last bits are the biased exponent of the nearest power of two.
  const Vec rounder = splat(0x1.8p23f + 127), rounded = x + rounder, fraction = x - (rounded - rounder);
  constexpr float kTaylor[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
  Vec series = splat(1.5403530e-4f);
  for (const float coefficient : kTaylor) series = multiply_add(series, fraction, splat(coefficient));
  return series * (Vec)((Bits)rounded << 23);
}

// x * sigmoid(t)
inline Vec times_sigmoid(Vec x, Vec t) { return x / (1 + exp2(smaller(splat(126), t * -kLog2E))); }

}  // namespace
}  // namespace baton
