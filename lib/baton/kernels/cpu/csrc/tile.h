// The inner loop of every matrix product: a few rows by kWidth columns of sums, kept in registers.
#pragma once

#include "vectors.h"

namespace baton {
namespace {

#ifdef BATON_BF16_DOT
constexpr bool kBf16Dot = true;
#else
constexpr bool kBf16Dot = false;
// Named only in branches that this level discards.
[[maybe_unused]] Vec dot_add(Vec, Vec, Vec) { __builtin_trap(); }
[[maybe_unused]] Vec narrow_bfloat16(Vec, Vec) { __builtin_trap(); }
[[maybe_unused]] Vec pair_bfloat16(Vec, Vec) { __builtin_trap(); }
#endif

// Whether products with T use `dot_add`. Their operands are then pairs of bfloat16, each moved about as one float.
template <class T>
constexpr bool kPaired = kBf16Dot&& kIsBfloat16<T>;

// How many values of the summed dimension one step of a product covers.
template <class T>
constexpr int kDepth = kPaired<T> ? 2 : 1;

template <bool Paired>
BATON_INLINE inline Vec product_add(Vec a, Vec b, Vec sum) {
  if constexpr (Paired) {
    return dot_add(a, b, sum);
  } else {
    return multiply_add(a, b, sum);
  }
}

// sums[r] += left(r) * columns
template <bool Paired, int Rows, class Left>
BATON_INLINE inline void add_products(Wide (&sums)[Rows], Wide columns, Left left) {
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    const Vec value = splat(left(r));
    sums[r].first = product_add<Paired>(value, columns.first, sums[r].first);
    sums[r].second = product_add<Paired>(value, columns.second, sums[r].second);
  }
}

// sums[r] += left(r, k) * right(k), over k in [0, steps). `left` gives a float and `right` a Wide.
template <bool Paired, int Rows, class Left, class Right>
BATON_INLINE inline void accumulate(Wide (&sums)[Rows], Index steps, Left left, Right right, bool in_order = false) {
  const auto step = [&](Wide(&into)[Rows], Index k) BATON_INLINE {
    add_products<Paired>(into, right(k), [&](int r) BATON_INLINE { return left(r, k); });
  };
  Index k = 0;
  // Each sum waits for its last addition, so a short tile keeps two sets of them.
  if (2 * Rows <= kTileRows && !in_order) {
    Wide others[Rows] = {};
    for (; k + 1 < steps; k += 2) {
      step(sums, k);
      step(others, k + 1);
    }
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) sums[r] = sums[r] + others[r];
  }
#pragma GCC unroll 2
  for (; k < steps; ++k) step(sums, k);
}

template <int N>
struct Count {
  static constexpr int value = N;
};

template <int Rows, class Tile>
BATON_INLINE inline void with_rows(Index rows, Index first, const Tile& tile) {
  if (rows == Rows) return tile(first, Count<Rows>{});
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, first, tile);
}

// Covers [0, rows) by calls of tile(first, Count<n>). The last two share what is left, since a short tile is slow.
template <class Tile>
BATON_INLINE inline void for_each_tile(Index rows, const Tile& tile) {
  for (Index first = 0; first < rows;) {
    const Index left = rows - first;
    const Index count = left <= kTileRows ? left : min(kTileRows, (left + 1) / 2);
    with_rows<kTileRows>(count, first, tile);
    first += count;
  }
}

}  // namespace
}  // namespace baton
