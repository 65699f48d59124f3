// The inner loop of quantized products: the codes of a block of inputs, for kWidth columns, times one row's inputs.
//
// A column's codes come in words of 32 bits, and a vector has one word of each of kLanes columns. A `Dot` multiplies
// the codes as they are. Its caller applies the zero and the scale once, to the block's sum. `prepare` makes a
// block of inputs, multiplied by `times`, into what `multiply` reads.
#pragma once

#include "vectors.h"

namespace baton {
namespace {

enum class Element { kInt8, kInt4, kFp4 };

using Ints = std::int32_t __attribute__((vector_size(sizeof(Bits))));
using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Bits))));

template <Element E>
constexpr int kCodeBits = E == Element::kInt8 ? 8 : 4;
template <Element E>
constexpr int kWordCodes = 32 / kCodeBits<E>;

// Twice the value of each E2M1 code, plus kFp4Zero. So they too are unsigned integers with a zero.
constexpr int kFp4Zero = 12;
constexpr std::uint8_t kFp4Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The lowest bit of a word's code number i. Each run of `Depth` codes is spread evenly over the word, so that a shift
// and a mask leave that run.
template <Element E, int Depth = kWordCodes<E> / 2>
constexpr int code_shift(int i) {
  return i % Depth * (32 / Depth) + i / Depth * kCodeBits<E>;
}

struct WideBits {
  Bits first, second;
};

inline WideBits load_words(const char* codes, int word) {
  const char* from = codes + word * sizeof(WideBits);
  return {(Bits)load(from), (Bits)load(from + sizeof(Bits))};
}

inline Vec to_floats(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

// Calls body(block) for each `Size` of a row's inputs. The last are padded with zeros.
template <int Size, class Body>
BATON_INLINE inline void for_each_block(const float* x, Index inputs, Body body) {
  for (Index first = 0; first < inputs; first += Size) {
    const float* block = x + first;
    float padded[Size];
    if (const Index left = inputs - first; left < Size) {
      std::memset(padded, 0, sizeof padded);
      block = static_cast<float*>(std::memcpy(padded, block, left * sizeof(float)));
    }
    body(block);
  }
}

// It is never 0. Compared as integers, NaN is the largest, and so it reaches the results.
template <int Size>
BATON_INLINE inline float largest_magnitude(const float* x) {
  std::int32_t largest = bit_cast<std::int32_t>(1e-20f);
#pragma GCC unroll 1
  for (int i = 0; i < Size; ++i) {
    const std::int32_t magnitude = bit_cast<std::int32_t>(x[i]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  return bit_cast<float>(largest);
}

// For magnitudes under 2^22. The sum has no bits for a fraction.
inline std::int32_t nearest_integer(float x) { return (bit_cast<std::uint32_t>(x + 0x1.8p23f) & 0x7fffff) - 0x400000; }

#ifdef BATON_INTEGER_DOT

// Without this on a running sum, GCC makes all the products first, and runs out of registers.
BATON_INLINE inline Bits in_order(Bits sum) {
  asm("" : "+v"(sum));
  return sum;
}

// Making floats of 4-bit codes takes longer than memory takes to deliver them. So the inputs become integers: a block's
// largest is 2^20 or more, which rounds about as much as a long sum of floats does. Each is split into signed digits.
//
// multiply_bytes(a, b): each 16 bits get the sum of two products, of unsigned bytes of `a` and signed bytes of `b`.
// multiply_shorts(a, b): each 32 bits get the sum of two products of signed 16-bit values.
// look_up(table, indices): each byte, which is under 16, is replaced by that entry.
template <Element E, int Size>
struct Dot {
  static constexpr bool kBytes = E != Element::kInt8;  // Products of 8-bit codes would overflow 16 bits.
  static constexpr int kDigits = kBytes ? 3 : 2, kDigitBits = kBytes ? 7 : 11;
  static constexpr int kSteps = 2 * Size / kWordCodes<E>;  // A step takes half of each word's codes.
  static_assert(!kBytes || Size / 2 * (E == Element::kFp4 ? 24 : 15) * 64 < 1 << 15, "A sum overflows 16 bits");

  using Step = WideBits;

  struct Inputs {
    std::uint32_t digits[kDigits][kSteps];  // lowest first, as bytes or as 16 bits
    float unit;                             // what the integer 1 stands for
    float minus_sum;
  };

  static void prepare(const float* __restrict x, float times, Inputs* __restrict to) {
    constexpr float kLargest = 1 << (kDigits * kDigitBits - 1);
    constexpr int kHalf = 1 << (kDigitBits - 1);
    const float largest = largest_magnitude<Size>(x), factor = kLargest / largest;
    std::uint32_t sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < Size; ++i) {
      std::int32_t rest = nearest_integer(x[i] * factor);
      sum += rest;
#pragma GCC unroll 4
      for (int d = 0; d < kDigits; ++d) {
        const std::int32_t higher = d + 1 < kDigits ? (rest + kHalf) >> kDigitBits : 0;
        const std::int32_t digit = rest - higher * 2 * kHalf;
        if constexpr (kBytes) {
          reinterpret_cast<std::int8_t*>(to->digits[d])[i] = digit;
        } else {
          reinterpret_cast<std::int16_t*>(to->digits[d])[i] = digit;
        }
        rest = higher;
      }
    }
    to->unit = largest / kLargest * times;
    to->minus_sum = std::int32_t(sum) * -to->unit;
  }

  BATON_INLINE static Step unpack(const char* codes, int step) {
    const auto half = [&](Bits words) BATON_INLINE {
      asm("" : "+v"(words));  // Otherwise GCC loads them again for the other half.
      if constexpr (!kBytes) return step % 2 ? (Bits)((Shorts)words >> 8) : words & 0x00ff00ff;
      const Bits nibbles = (step % 2 ? words >> 4 : words) & 0x0f0f0f0f;
      return E == Element::kFp4 ? look_up(kFp4Integers, nibbles) : nibbles;
    };
    const WideBits words = load_words(codes, step / 2);
    return {half(words.first), half(words.second)};
  }

  template <class Steps>
  BATON_INLINE static Wide multiply(Steps steps, const Inputs& x) {
    Bits first[kDigits] = {}, second[kDigits] = {};
#pragma GCC unroll 32
    for (int k = 0; k < kSteps; ++k) {
      Step codes = steps(k);
      asm("" : "+v"(codes.first), "+v"(codes.second));  // Otherwise GCC loads them again for each digit.
#pragma GCC unroll 4
      for (int d = 0; d < kDigits; ++d) {
        const Bits digits = Bits{} + x.digits[d][k];
        first[d] = add_products(first[d], codes.first, digits);
        second[d] = add_products(second[d], codes.second, digits);
      }
    }
    return {join(first), join(second)};
  }

 private:
  BATON_INLINE static Bits add_products(Bits sum, Bits codes, Bits digits) {
    if constexpr (kBytes) return in_order((Bits)((Shorts)sum + (Shorts)multiply_bytes(codes, digits)));
    return in_order(sum + multiply_shorts(codes, digits));
  }

  BATON_INLINE static Vec join(const Bits (&sums)[kDigits]) {
    if constexpr (kBytes) {
      const auto weighed = [&](int d) BATON_INLINE {
        return multiply_shorts(sums[d], Bits{} + (0x00010001u << d * kDigitBits));
      };
      return to_floats(weighed(0) + weighed(1) + weighed(2));
    } else {
      return multiply_add(to_floats(sums[1]), splat(1 << kDigitBits), to_floats(sums[0]));
    }
  }
};

#else

// In floats, since the compiler's notation has no products of small integers.
template <Element E, int Size>
struct Dot {
  static constexpr int kSteps = Size;
  using Step = Wide;

  struct Inputs {
    float values[Size];
    float minus_sum;
    static constexpr float unit = 1;
  };

  static void prepare(const float* x, float times, Inputs* to) {
    for (int i = 0; i < Size; ++i) to->values[i] = x[i] * times;
    Vec sum{};
    for (int i = 0; i < Size; i += kLanes) sum += load(to->values + i);
    to->minus_sum = -sum_lanes(sum);
  }

  BATON_INLINE static Step unpack(const char* codes, int step) {
    const auto value = [&](Bits words) BATON_INLINE {
      const Bits code = words >> code_shift<E>(step % kWordCodes<E>) & ((1 << kCodeBits<E>)-1);
      if constexpr (E != Element::kFp4) return to_floats(code);
      // As the leading bits of a float, the magnitudes give 1, 1.5, 2, 3, 4, 6, 8 and 12. The first two must be 0 and 1.
      const Vec normal = (Vec)(((code & 7) << 22) + 0x3f800000), magnitude = smaller(normal, normal + normal - 2);
      return (Vec)((Bits)magnitude | (code & 8) << 28) + float(kFp4Zero);
    };
    const WideBits words = load_words(codes, step / kWordCodes<E>);
    return {value(words.first), value(words.second)};
  }

  template <class Steps>
  BATON_INLINE static Wide multiply(Steps steps, const Inputs& x) {
    Wide sums[4] = {};  // each waits for its last addition
#pragma GCC unroll 1
    for (int first = 0; first < kSteps; first += 8) {
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const Step codes = steps(first + i);
        const Vec value = splat(x.values[first + i]);
        Wide& sum = sums[i % 4];
        sum = {multiply_add(value, codes.first, sum.first), multiply_add(value, codes.second, sum.second)};
      }
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
};

#endif

}  // namespace
}  // namespace baton
