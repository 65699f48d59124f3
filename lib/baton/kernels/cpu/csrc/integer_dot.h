// The integer products that each instruction set has for quantized weights and quantized activations.
//
// A step multiplies kDepth codes of each column by kDepth inputs, which come as one word that is broadcast.
// add(sums, codes, inputs) takes one step. A block's sums start at begin(offset), and end(sums, offset) gives their
// total and the offset as 32-bit integers. kLargest bounds the inputs, so that kMaxBlock of them overflow no sum.
#pragma once

#include <type_traits>

#include "blocks.h"

namespace baton {
namespace {

// Stands in where a level has no fast product.
struct NoDot {
  static constexpr int kDepth = 0;
};

struct SumsIn32Bits {
  static Bits begin(Bits offset) { return offset; }
  static Bits end(Bits sums, Bits) { return sums; }
};

// Each half of a lane sums 16 of a block's products.
template <Element E>
struct SumsIn16Bits {
  static constexpr int kMaxBlock = 32, kLargest = E == Element::kFp4 ? 85 : 127;
  static_assert(kMaxBlock / 2 * kLargest * (E == Element::kFp4 ? 2 * kFp4Zero : 15) < 1 << 15, "A sum overflows");

  static Bits begin(Bits) { return Bits{}; }

  static Bits end(Bits sums, Bits offset) {
#ifdef BATON_INTEGER_DOT
    return multiply_shorts(sums, Bits{} + 0x00010001) + offset;
#else
    return (Bits)(((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16)) + offset;
#endif
  }
};

#ifdef BATON_INTEGER_DOT

// For int8, with codes and inputs in 16 bits.
struct WideDot : SumsIn32Bits {
  using Input = std::int16_t;
  static constexpr int kDepth = 2, kLargest = 16383, kMaxBlock = 64;

  static Bits add(Bits sums, Bits codes, Bits inputs) { return in_order(sums + multiply_shorts(codes, inputs)); }
};

#else

using WideDot = NoDot;

#endif

#if defined(BATON_BYTE_DOT)

// add_byte_products(sums, a, b): each 32 bits get four more products, of unsigned bytes of `a` and signed bytes of `b`.
template <Element E>
struct ByteDot : SumsIn32Bits {
  using Input = std::int8_t;
  // An outlier coarsens its whole block. That matters beside the error of 8-bit weights, but not beside that of 4 bits.
  static constexpr int kDepth = 4, kLargest = 127, kMaxBlock = E == Element::kInt8 ? 32 : 64;

  static Bits add(Bits sums, Bits codes, Bits inputs) { return add_byte_products(sums, codes, inputs); }
};

template <Element E>
using IntegerDot = ByteDot<E>;

#elif defined(BATON_INTEGER_DOT)

template <Element E>
struct NibbleDot : SumsIn16Bits<E> {
  using Input = std::int8_t;
  static constexpr int kDepth = 4;

  static Bits add(Bits sums, Bits codes, Bits inputs) {
    return in_order((Bits)((Shorts)sums + (Shorts)multiply_bytes(codes, inputs)));
  }
};

// Two products of 8 bits by 8 would overflow `multiply_bytes`.
template <Element E>
using IntegerDot = std::conditional_t<E == Element::kInt8, WideDot, NibbleDot<E>>;

#else

// The compiler's notation has no widening product, so only int4 gains: a vector holds twice as many as of floats.
struct NibbleDot : SumsIn16Bits<Element::kInt4> {
  using Input = std::int16_t;
  static constexpr int kDepth = 2;

  static Bits add(Bits sums, Bits codes, Bits inputs) { return (Bits)((Shorts)sums + (Shorts)codes * (Shorts)inputs); }
};

template <Element E>
using IntegerDot = std::conditional_t<E == Element::kInt4, NibbleDot, NoDot>;

#endif

}  // namespace
}  // namespace baton
