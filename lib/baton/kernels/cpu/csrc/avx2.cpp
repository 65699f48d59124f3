// AVX2 with FMA and F16C. portable.cpp says what each primitive means.
#include <immintrin.h>

#include <cstdint>

namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
using Vec = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));

Vec splat(float x) { return _mm256_set1_ps(x); }
Vec multiply_add(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }
Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
Vec smaller(Vec a, Vec b) { return _mm256_min_ps(a, b); }

float largest_lane(Vec v) {
  v = larger(v, _mm256_permute2f128_ps(v, v, 1));
  v = larger(v, _mm256_permute_ps(v, 0x4e));
  return larger(v, _mm256_permute_ps(v, 0xb1))[0];
}

Vec sum_each(const Vec (&v)[kLanes]) {
  const auto fold = [](Vec a, Vec b) -> Vec { return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd); };
  const Vec low = fold(fold(v[0], v[1]), fold(v[2], v[3])), high = fold(fold(v[4], v[5]), fold(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

Bits load_lanes(const void* from, int count) {
  const __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  return (Bits)_mm256_maskload_epi32(static_cast<const int*>(from), wanted);
}

Bits extend_bytes(const void* from) {
  return (Bits)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}

template <int Half>
Vec widen_float16(Bits bits) {
  return _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, Half));
}

// The integer products of blocks.h, which says what they mean.
#define BATON_INTEGER_DOT
Bits multiply_bytes(Bits a, Bits b) { return (Bits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
Bits multiply_shorts(Bits a, Bits b) { return (Bits)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

Bits look_up(const std::uint8_t* table, Bits indices) {
  const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(entries), (__m256i)indices);
}

// For compressed.h. Both work within each 128 bits, and the second undoes the first.
#define BATON_COMPRESSION
template <int Half>
Bits interleave_bytes(Bits low, Bits high) {
  return (Bits)(Half ? _mm256_unpackhi_epi8((__m256i)low, (__m256i)high)
                     : _mm256_unpacklo_epi8((__m256i)low, (__m256i)high));
}
Bits narrow_shorts(Bits first, Bits second) { return (Bits)_mm256_packus_epi16((__m256i)first, (__m256i)second); }

}  // namespace

#include "level.h"

const baton::Level baton::kAvx2 = kLevel;
