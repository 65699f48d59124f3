// Attention for single tokens, which memory bounds. Keys and values are read where they lie, with lanes across a head.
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

// The scores of kLanes keys.
template <class T>
BATON_INLINE inline Vec score_keys(const float* query, KeyRows<T> keys, Index head_size) {
  Vec sums[kLanes] = {};
  const auto add = [&](Index i, Index count) BATON_INLINE {
    const Wide q = load_wide(query + i);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) {
      const Wide k = load_wide(keys[j] + i, count);
      sums[j] = multiply_add(q.second, k.second, multiply_add(q.first, k.first, sums[j]));
    }
  };
  Index i = 0;
  for (; i + kWidth <= head_size; i += kWidth) add(i, kWidth);
  if (i < head_size) add(i, head_size - i);
  return sum_each(sums);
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

// Adds `count` keys of one KV head to the partials of its `Rows` query heads, and fetches the keys and values of `next`.
template <class T, int Rows>
__attribute__((noinline)) void attend_keys(const Pages<T>& pages, const float* queries, KeyRows<T> keys, Index count,
                                           KeyRows<T> next, float* partials) {
  const Index size = pages.head_size, padded = pages.padded_size;
  float weights[Rows][kDecodeKeys];
  for (Index first = 0; first < count; first += kLanes) {
    for (int r = 0; r < Rows; ++r) {
      for (int j = r * kLanes / Rows; j < (r + 1) * kLanes / Rows; ++j) pages.prefetch(next[first + j]);
      save(weights[r] + first, score_keys<T>(queries + r * padded, {keys.rows + first, keys.offset}, size));
    }
  }
  Vec shrink[Rows];
  for (int r = 0; r < Rows; ++r) shrink[r] = weigh_scores(weights[r], count, partial_at(partials, r, padded));

  const auto add_values = [&](Index i, Index width) BATON_INLINE {
    Wide sums[Rows];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Wide before = load_wide(partial_at(partials, r, padded).values() + i);
      sums[r] = {before.first * shrink[r], before.second * shrink[r]};
    }
    const Index offset = pages.value_offset + i;
    const auto left = [&](int r, Index k) BATON_INLINE { return weights[r][k]; };
    accumulate<false>(sums, count, left, [&](Index k) BATON_INLINE {
      for (Index j = 0; j < kWidth; j += kCacheLine / sizeof(T)) __builtin_prefetch(next[k] + offset + j);
      return load_wide(keys[k] + offset, width);
    });
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) save(partial_at(partials, r, padded).values() + i, sums[r]);
  };
  Index i = 0;
  for (; i + kWidth <= size; i += kWidth) add_values(i, kWidth);
  if (i < size) add_values(i, size - i);
}

template <class T>
void attend_span(const Pages<T>& pages, const float* token_queries, const KeySpan& span, float* partials) {
  const Index size = pages.head_size, padded = pages.padded_size;
  const T* rows[2][kDecodeKeys];  // of this round and of the next, in turn
  pages.locate(span.pages, span.first_key, span.end_key, rows[0]);

  float* queries = scratch(Scratch::kTask, pages.heads * padded);
  std::memset(queries, 0, pages.heads * padded * sizeof(float));
  std::memset(partials, 0, pages.heads * (kWidth + padded) * sizeof(float));
  for (Index head = 0; head < pages.heads; ++head) {
    for (Index i = 0; i < size; ++i) queries[head * padded + lane_of<T>(i)] = token_queries[head * size + i] * pages.scale;
    partial_at(partials, head, padded).largest = splat(kNoScore);
  }

  for (Index first = span.first_key, turn = 0; first < span.end_key; first += kDecodeKeys, turn ^= 1) {
    pages.locate(span.pages, first + kDecodeKeys, span.end_key, rows[turn ^ 1]);
    for (Index kv_head = 0; kv_head < pages.kv_heads; ++kv_head) {
      const KeyRows<T> keys{rows[turn], kv_head * pages.head_stride};
      const bool last = kv_head + 1 == pages.kv_heads;
      const KeyRows<T> next{rows[turn ^ last], last ? 0 : keys.offset + pages.head_stride};
      for_each_tile(pages.group, [&](Index row, auto tile_rows) {
        const Index head = kv_head * pages.group + row;
        attend_keys<T, decltype(tile_rows)::value>(pages, queries + head * padded, keys,
                                                   min(kDecodeKeys, span.end_key - first), next,
                                                   partials + head * (kWidth + padded));
      });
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
  const Pages<T> pages(layer);
  const Index heads = pages.heads, size = pages.head_size, padded = pages.padded_size;
  const Index span_floats = heads * (kWidth + padded);
  float* partials = scratch(Scratch::kJob, work.span_count * span_floats);
  parallel_for(work.span_count, threads, [&](Index s) {
    attend_span(pages, layer.qkv + work.spans[s].token * pages.qkv_stride, work.spans[s], partials + s * span_floats);
  });
  for_each_row(work.span_count, span_floats, threads, [&](Index first) {
    const Index token = work.spans[first].token;
    if (first > 0 && work.spans[first - 1].token == token) return;
    for (Index head = 0; head < heads; ++head) {
      Partial& whole = partial_at(partials, first * heads + head, padded);
      for (Index s = first + 1; s < work.span_count && work.spans[s].token == token; ++s) {
        merge(whole, partial_at(partials, s * heads + head, padded), padded);
      }
      const float scale = 1 / sum_lanes(whole.total);
      for (Index i = 0; i < size; ++i) out[(token * heads + head) * size + i] = whole.values()[lane_of<T>(i)] * scale;
    }
  });
}

}  // namespace
}  // namespace baton
