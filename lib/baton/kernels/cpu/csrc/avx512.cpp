// AVX-512 with BF16 and VNNI, which every processor with BF16 has. portable.cpp says what each primitive means.
#include <immintrin.h>

#include <cstdint>

namespace {

constexpr int kLanes = 16;
constexpr int kTileRows = 8;  // sixteen sums hide the latency, and each row takes a general register for its address
// Products with stored bfloat16 use `dot_add`, which does twice the work of `multiply_add`. The other operand is then
// rounded to bfloat16 too.
#define BATON_BF16_DOT
using Vec = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));

Vec splat(float x) { return _mm512_set1_ps(x); }
Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }
Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
Vec smaller(Vec a, Vec b) { return _mm512_min_ps(a, b); }
float largest_lane(Vec v) { return _mm512_reduce_max_ps(v); }

Vec sum_each(const Vec (&v)[kLanes]) {
  const auto fold = [](Vec a, Vec b) -> Vec { return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd); };
  const auto four = [&](int i) { return fold(fold(v[i], v[i + 1]), fold(v[i + 2], v[i + 3])); };
  const auto fold_quarters = [](Vec a, Vec b) -> Vec {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  };
  return fold_quarters(fold_quarters(four(0), four(4)), fold_quarters(four(8), four(12)));
}

Bits load_lanes(const void* from, int count) { return (Bits)_mm512_maskz_loadu_epi32((1u << count) - 1, from); }

Bits extend_bytes(const void* from) {
  return (Bits)_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}

template <int Half>
Vec widen_float16(Bits bits) {
  return _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)bits, Half));
}

// Each lane of `a` and `b` holds two bfloat16 values. Adds both products to the lane of `sum`.
Vec dot_add(Vec a, Vec b, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// The values of `first` and then those of `second`, as bfloat16.
Vec narrow_bfloat16(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// Lane i holds lane i of `low` and lane i of `high`, as bfloat16.
Vec pair_bfloat16(Vec low, Vec high) {
  const Bits lanes{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Vec)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), (__m512i)narrow_bfloat16(low, high));
}

// The integer products of blocks.h, which says what they mean.
#define BATON_INTEGER_DOT
Bits multiply_bytes(Bits a, Bits b) { return (Bits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
Bits multiply_shorts(Bits a, Bits b) { return (Bits)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

// As an intrinsic, GCC 12 would copy each sum to another register and back.
#define BATON_BYTE_DOT
Bits add_byte_products(Bits sums, Bits a, Bits b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

Bits look_up(const std::uint8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), (__m512i)indices);
}

// For compressed.h. Both work within each 128 bits, and the second undoes the first.
#define BATON_COMPRESSION
template <int Half>
Bits interleave_bytes(Bits low, Bits high) {
  return (Bits)(Half ? _mm512_unpackhi_epi8((__m512i)low, (__m512i)high)
                     : _mm512_unpacklo_epi8((__m512i)low, (__m512i)high));
}
Bits narrow_shorts(Bits first, Bits second) { return (Bits)_mm512_packus_epi16((__m512i)first, (__m512i)second); }

}  // namespace

#include "level.h"

const baton::Level baton::kAvx512 = kLevel;
