// Attention for a few tokens, which memory bounds. Keys and values are read where they lie, with lanes across a head.
// Each span of keys gives a partial softmax, and a second pass merges those of a token.
#pragma once

#include "pages.h"
#include "tile.h"

namespace baton {
namespace {

constexpr int kDecodeKeys = 32;

// One query head's softmax so far. In memory, its `padded_size` weighted sums of values follow it.
struct Partial {
  Vec largest;  // score, in every lane
  Vec total;    // of the weights, spread over the lanes

  float* values() { return reinterpret_cast<float*>(this + 1); }
};

inline Partial& partial_at(float* partials, Index index, Index padded_size) {
  return *reinterpret_cast<Partial*>(partials + index * (kWidth + padded_size));
}

// One head's keys: each is `offset` from its row.
template <class T>
struct KeyRows {
  const T* const* rows;
  Index offset;

  const T* operator[](Index i) const { return rows[i] + offset; }
};

// How many keys `score_keys` takes at once: the largest power of two whose sums fit in registers.
constexpr int keys_at_once(int rows) {
  int keys = kLanes;
  while (keys * rows > 2 * kTileRows) keys /= 2;
  return keys;
}

// The scores of keys [first, first + kLanes) for `Rows` queries.
template <class T, int Rows>
BATON_INLINE inline void score_keys(const Pages<T>& pages, const float* queries, KeyRows<T> keys, KeyRows<T> next,
                                    Index first, float (&scores)[Rows][kDecodeKeys]) {
  constexpr int kKeys = keys_at_once(Rows);
  const Index size = pages.head_size, padded = pages.padded_size;
  Vec products[Rows][kLanes];
  for (int part = 0; part < kLanes; part += kKeys) {
    const T* ahead = next[first + part];
    Vec sums[Rows][kKeys] = {};
    for_each_stretch(size, [&](Index i, Index width) BATON_INLINE {
      prefetch(ahead + i * kKeys, kKeys * kWidth);
#pragma GCC unroll 16
      for (int j = 0; j < kKeys; ++j) {
        const Wide key = load_wide(keys[first + part + j] + i, width);
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) {
          const Wide query = load_wide(queries + r * padded + i);
          sums[r][j] = multiply_add(query.second, key.second, multiply_add(query.first, key.first, sums[r][j]));
        }
      }
    });
#pragma GCC unroll 16
    for (int n = 0; n < Rows * kKeys; ++n) products[n / kKeys][part + n % kKeys] = sums[n / kKeys][n % kKeys];
  }
  for (int r = 0; r < Rows; ++r) save(scores[r] + first, sum_each(products[r]));
}

// Turns the first `count` scores into weights, and returns the factor by which earlier weights shrink.
inline Vec weigh_scores(float* scores, Index count, Partial& partial) {
  for (Index i = count; i < kDecodeKeys; ++i) scores[i] = -kInfinity;
  Vec largest = partial.largest;
  for (int i = 0; i < kDecodeKeys; i += kLanes) largest = larger(largest, load(scores + i));
  largest = splat(largest_lane(largest));
  const Vec shrink = exp2(partial.largest - largest);
  Vec total = partial.total * shrink;
  for (int i = 0; i < kDecodeKeys; i += kLanes) {
    const Vec weights = exp2(load(scores + i) - largest);
    save(scores + i, weights);
    total += weights;
  }
  partial = {largest, total};
  return shrink;
}

// Adds `count` keys of one KV head to the partials of its `Rows` query heads, and fetches the keys and values of
// `next`. Fetching at an even pace matters more than missing nothing, so it takes a few neighbouring keys to share a
// page.
template <class T, int Rows>
__attribute__((noinline)) void attend_keys(const Pages<T>& pages, const float* queries, KeyRows<T> keys, Index count,
                                           KeyRows<T> next, float* partials) {
  const Index size = pages.head_size, padded = pages.padded_size;
  float weights[Rows][kDecodeKeys];
  for (Index first = 0; first < count; first += kLanes) score_keys(pages, queries, keys, next, first, weights);
  Vec shrink[Rows];
  for (int r = 0; r < Rows; ++r) {
    pages.cap(weights[r], count);
    shrink[r] = weigh_scores(weights[r], count, partial_at(partials, r, padded));
  }

  for_each_stretch(size, [&](Index i, Index width) BATON_INLINE {
    Wide sums[Rows];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) sums[r] = load_wide(partial_at(partials, r, padded).values() + i) * twice(shrink[r]);
    const Index offset = pages.value_offset + i;
    const T* ahead = next[std::uint32_t(i * kDecodeKeys) / std::uint32_t(size)] + pages.value_offset;
    const auto left = [&](int r, Index k) BATON_INLINE { return weights[r][k]; };
    accumulate<false>(sums, count, left, [&](Index k) BATON_INLINE {
      prefetch(ahead + k * kWidth, kWidth);
      return load_wide(keys[k] + offset, width);
    });
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) save(partial_at(partials, r, padded).values() + i, sums[r]);
  });
}

// `following` is what this thread will likely do next, whose first keys it fetches at its end.
template <class T>
void attend_span(const Pages<T>& pages, const Layer& layer, const AttentionWork& work, const KeySpan& span,
                 const KeySpan& following, float* all_partials) {
  const Index size = pages.head_size, padded = pages.padded_size;
  const T* rows[2][kDecodeKeys];  // of this round and of the next, in turn
  pages.locate(span.pages, span.first_key, span.end_key, rows[0]);

  const Index first_head = span.first_kv_head * pages.group, heads = span.end_kv_head * pages.group - first_head;
  float* all_queries = scratch(Scratch::kTask, (span.end_token - span.first_token) * heads * padded);
  // The heads of these two are counted from the span's first.
  const auto queries = [&](Index token, Index head) {
    return all_queries + ((token - span.first_token) * heads + head) * padded;
  };
  const auto partials = [&](Index token, Index head) {
    return &partial_at(all_partials, (work.part_starts[token] + span.part) * pages.heads + first_head + head, padded);
  };
  for (Index token = span.first_token; token < span.end_token; ++token) {
    for (Index head = 0; head < heads; ++head) {
      const float* from = layer.qkv + token * pages.qkv_stride + (first_head + head) * size;
      Partial& partial = *partials(token, head) = {splat(kNoScore), Vec{}};
      for (Index i = 0; i < size; i += kWidth) {
        save(queries(token, head) + i, to_stored_order<T>(load_wide(from + i, size - i) * twice(splat(pages.scale))));
        save(partial.values() + i, Wide{});
      }
    }
  }

  for (Index first = span.first_key, turn = 0; first < span.end_key; first += kDecodeKeys, turn ^= 1) {
    const bool last_round = first + kDecodeKeys >= span.end_key;
    const KeySpan& later = last_round ? following : span;
    pages.locate(later.pages, last_round ? later.first_key : first + kDecodeKeys, later.end_key, rows[turn ^ 1]);
    for (Index kv_head = span.first_kv_head; kv_head < span.end_kv_head; ++kv_head) {
      const KeyRows<T> keys{rows[turn], kv_head * pages.head_stride};
      const bool last = kv_head + 1 == span.end_kv_head;
      const KeyRows<T> next{rows[turn ^ last], (last ? later.first_kv_head : kv_head + 1) * pages.head_stride};
      for (Index token = span.first_token; token < span.end_token; ++token) {
        const Index count = min(kDecodeKeys, layer.positions[token] + 1 - first);
        if (count <= 0) continue;
        for_each_tile(pages.group, [&](Index row, auto tile_rows) {
          const Index head = kv_head * pages.group + row - first_head;
          attend_keys<T, decltype(tile_rows)::value>(pages, queries(token, head), keys, count, next,
                                                     reinterpret_cast<float*>(partials(token, head)));
        });
      }
    }
  }
}

inline void merge(Partial& into, Partial& other, Index padded_size) {
  const Vec largest = larger(into.largest, other.largest);
  const Vec ours = exp2(into.largest - largest), theirs = exp2(other.largest - largest);
  for (Index i = 0; i < padded_size; i += kLanes) {
    save(into.values() + i, load(into.values() + i) * ours + load(other.values() + i) * theirs);
  }
  into = {largest, into.total * ours + other.total * theirs};
}

template <class T>
void attend_spans(const Layer& layer, const AttentionWork& work, float* out, int threads) {
  if (work.span_count == 0) return;
  const Pages<T> pages(layer, work);
  const Index heads = pages.heads, size = pages.head_size, padded = pages.padded_size;
  const Index floats = work.part_starts[layer.tokens] * heads * (kWidth + padded);
  float* partials = scratch(Scratch::kJob, floats);
  parallel_for(work.span_count, threads, [&](Index s) {
    attend_span(pages, layer, work, work.spans[s], work.spans[min(s + 1, work.span_count - 1)], partials);
  });
  for_each_row(layer.tokens, floats / layer.tokens, threads, [&](Index token) {
    const Index first = work.part_starts[token], end = work.part_starts[token + 1];
    for (Index head = 0; head < heads && first < end; ++head) {
      Partial& whole = partial_at(partials, first * heads + head, padded);
      for (Index part = first + 1; part < end; ++part) {
        merge(whole, partial_at(partials, part * heads + head, padded), padded);
      }
      const Wide scale = twice(splat(pages.result_scale(head, whole.largest[0], sum_lanes(whole.total))));
      float* to = out + (token * heads + head) * size;
      for (Index i = 0; i < size; i += kWidth) {
        save(to + i, from_stored_order<T>(load_wide(whole.values() + i) * scale), size - i);
      }
    }
  });
}

}  // namespace
}  // namespace baton
