// Attention for many tokens of a sequence, which arithmetic bounds. Each lane is one query, so the softmax needs no
// sums across lanes and keys need no transposing. A stretch of keys and values is staged once, and then serves every
// panel of kWidth queries in the block.
#pragma once

#include "pages.h"
#include "tile.h"

namespace baton {
namespace {

constexpr int kPrefillKeys = 96;  // a multiple of every level's kTileRows

// kWidth queries and their softmax so far.
struct QueryPanel {
  Wide largest, total;
  std::int32_t positions[kWidth];  // ascending: spare lanes repeat the last query
  Wide* queries;                   // [steps]
  Wide* values;                    // [padded_size] weighted sums
};

template <class T>
class BlockAttention {
 public:
  BlockAttention(const Layer& layer, const QueryBlock& block, Index window)
      : layer_(layer),
        pages_(layer),
        block_(block),
        window_(window),
        size_(pages_.padded_size),
        steps_(size_ / kDepth<T>),
        panel_count_(ceil_div(block.end_row - block.first_row, kWidth)) {
    const Index staged = kPrefillKeys * steps_, panel_wides = steps_ + size_;
    const Index panel_floats = panel_wides * kWidth + sizeof(QueryPanel) / sizeof(float);
    keys_ = scratch(Scratch::kTask, 2 * staged + kPrefillKeys * kWidth + panel_count_ * panel_floats);
    values_ = keys_ + staged;
    scores_ = reinterpret_cast<Wide*>(values_ + staged);
    Wide* wides = scores_ + kPrefillKeys;
    std::memset(wides, 0, panel_count_ * panel_floats * sizeof(float));
    panels_ = reinterpret_cast<QueryPanel*>(wides + panel_count_ * panel_wides);
    for (Index p = 0; p < panel_count_; ++p, wides += panel_wides) {
      panels_[p].largest = {splat(kNoScore), splat(kNoScore)};
      panels_[p].queries = wides;
      panels_[p].values = wides + steps_;
      load_queries(panels_[p], block.first_row + p * kWidth);
    }
  }

  void run(float* out) {
    const Index end = end_key(panels_[panel_count_ - 1]);
    for (Index first = first_key(panels_[0]); first < end; first += kPrefillKeys) {
      stage(first, end);
      for (Index p = 0; p < panel_count_; ++p) {
        QueryPanel& panel = panels_[p];
        const Index count = round_up(min(kPrefillKeys, end_key(panel) - first), kDepth<T>);
        if (count <= 0 || first + count <= first_key(panel)) continue;
        score(panel, count);
        mask(panel, first, count);
        add_values(panel, count, weigh(panel, count));
      }
    }
    for (Index p = 0; p < panel_count_; ++p) write(panels_[p], block_.first_row + p * kWidth, out);
  }

 private:
  Index first_key(const QueryPanel& panel) const { return max(panel.positions[0] + 1 - window_, 0); }
  Index end_key(const QueryPanel& panel) const { return panel.positions[kWidth - 1] + 1; }
  Index head_of(Index row) const { return block_.kv_head * pages_.group + row % pages_.group; }

  void load_queries(QueryPanel& panel, Index first_row) const {
    for (Index lane = 0; lane < kWidth; ++lane) {
      const Index row = min(first_row + lane, block_.end_row - 1), token = row / pages_.group;
      panel.positions[lane] = layer_.positions[token];
      const float* from = layer_.qkv + token * pages_.qkv_stride + head_of(row) * pages_.head_size;
      float* to = reinterpret_cast<float*>(panel.queries) + lane;
      for (Index i = 0; i < pages_.head_size; i += kWidth) {
        Wide query = load_wide(from + i, pages_.head_size - i);
        query = {query.first * pages_.scale, query.second * pages_.scale};
        if constexpr (kPaired<T>) query.first = narrow_bfloat16(query.first, query.second);
        float words[kWidth];
        save(words, query);
#pragma GCC unroll 32
        for (int j = 0; j < kWidth / kDepth<T>; ++j) {
          to[(i / kDepth<T> + (kPaired<T> ? j : lane_of<T>(j))) * kWidth] = words[j];
        }
      }
    }
  }

  // Copies keys and values out of their pages, as `accumulate` wants its left operand.
  void stage(Index first, Index end) {
    const T* rows[kPrefillKeys];
    pages_.locate(block_.pages, first, end, rows);
    const Index to_key = block_.kv_head * pages_.head_stride, to_value = to_key + pages_.value_offset;
    const Index count = round_up(min(kPrefillKeys, end - first), kDepth<T>), size = size_, steps = steps_;
    const Index head_size = pages_.head_size;
    float *keys = keys_, *values = values_;
    for (Index k = 0; k < count; k += kDepth<T>) {
      for (Index i = 0; i < size; i += kWidth) {
        const Index width = head_size - i;
        Wide value = load_wide(rows[k] + to_value + i, width);
        if constexpr (kPaired<T>) {
          // Scores sum along a head, where the pool has its pairs. Values sum over keys.
          for (Index j = k; j < k + 2; ++j) save(keys + j * steps + i / 2, load(rows[j] + to_key + i, width / 2));
          const Wide next = load_wide(rows[k + 1] + to_value + i, width);
          value = {pair_bfloat16(value.first, next.first), pair_bfloat16(value.second, next.second)};
        } else {
          save(keys + k * steps + i, load_wide(rows[k] + to_key + i, width));
        }
        save(values + k / kDepth<T> * size + i, value);
      }
    }
  }

  __attribute__((noinline)) void score(const QueryPanel& panel, Index count) {
    const Index steps = steps_;
    const Wide* queries = panel.queries;
    for_each_tile(count, [&](Index first, auto rows) BATON_INLINE {
      constexpr int kRows = decltype(rows)::value;
      const float* keys = keys_ + first * steps;
      Wide sums[kRows] = {};
      const auto left = [&](int r, Index k) BATON_INLINE { return keys[r * steps + k]; };
      accumulate<kPaired<T>>(sums, steps, left, [&](Index k) BATON_INLINE { return Wide{queries[k].first, queries[k].second}; });
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) scores_[first + r].first = sums[r].first, scores_[first + r].second = sums[r].second;
    });
  }

  void mask(const QueryPanel& panel, Index first, Index count) {
    if (first + count <= panel.positions[0] + 1 && first >= end_key(panel) - window_) return;
    // A later key's distance wraps around, to beyond any window.
    const std::uint32_t window = min(window_, end_key(panel));
    const auto hide = [&](Vec& scores, const std::int32_t* positions, std::uint32_t key) {
      scores = (Bits)load(positions) - key < window ? scores : splat(-kInfinity);
    };
    for (Index k = 0; k < count; ++k) {
      hide(scores_[k].first, panel.positions, first + k);
      hide(scores_[k].second, panel.positions + kLanes, first + k);
    }
  }

  // Turns the scores into weights, and returns the factors by which earlier weights shrink.
  __attribute__((noinline)) Wide weigh(QueryPanel& panel, Index count) {
    Wide* scores = scores_;
    Vec first = panel.largest.first, second = panel.largest.second;
    for (Index k = 0; k < count; ++k) first = larger(first, scores[k].first), second = larger(second, scores[k].second);
    const Wide shrink{exp2(panel.largest.first - first), exp2(panel.largest.second - second)};
    Wide total{panel.total.first * shrink.first, panel.total.second * shrink.second};
    const auto weights_of = [&](Index k) BATON_INLINE {
      const Wide weights{exp2(scores[k].first - first), exp2(scores[k].second - second)};
      total = {total.first + weights.first, total.second + weights.second};
      return weights;
    };
    for (Index k = 0; k < count; k += kDepth<T>) {
      Wide weights = weights_of(k);
      if constexpr (kPaired<T>) {
        const Wide next = weights_of(k + 1);
        weights = {pair_bfloat16(weights.first, next.first), pair_bfloat16(weights.second, next.second)};
      }
      save(reinterpret_cast<float*>(scores + k / kDepth<T>), weights);
    }
    panel.largest = {first, second};
    panel.total = total;
    return shrink;
  }

  __attribute__((noinline)) void add_values(QueryPanel& panel, Index count, const Wide& shrink) {
    const Index size = size_;
    const Wide* weights = scores_;
    for_each_tile(size, [&](Index first, auto rows) BATON_INLINE {
      constexpr int kRows = decltype(rows)::value;
      const float* values = values_ + first;
      Wide* before = panel.values + first;
      Wide sums[kRows];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) sums[r] = {before[r].first * shrink.first, before[r].second * shrink.second};
      const auto left = [&](int r, Index k) BATON_INLINE { return values[k * size + r]; };
      accumulate<kPaired<T>>(sums, count / kDepth<T>, left, [&](Index k) BATON_INLINE { return Wide{weights[k].first, weights[k].second}; });
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) before[r].first = sums[r].first, before[r].second = sums[r].second;
    });
  }

  void write(const QueryPanel& panel, Index first_row, float* out) const {
    const Wide scale{1 / panel.total.first, 1 / panel.total.second};
    for (Index i = 0; i < size_; ++i) panel.values[i].first *= scale.first, panel.values[i].second *= scale.second;
    for (Index row = first_row; row < min(first_row + kWidth, block_.end_row); ++row) {
      const float* from = reinterpret_cast<const float*>(panel.values) + (row - first_row);
      float* to = out + (row / pages_.group * pages_.heads + head_of(row)) * pages_.head_size;
      for (Index i = 0; i < pages_.head_size; ++i) to[i] = from[lane_of<T>(i) * kWidth];
    }
  }

  const Layer& layer_;
  const Pages<T> pages_;
  const QueryBlock& block_;
  const Index window_, size_, steps_, panel_count_;
  float* keys_;    // [kPrefillKeys, steps]
  float* values_;  // [kPrefillKeys / kDepth, size]
  Wide* scores_;   // [kPrefillKeys] of one panel, and then its weights
  QueryPanel* panels_;
};

template <class T>
void attend_blocks(const Layer& layer, const AttentionWork& work, float* out, int threads) {
  parallel_for(work.block_count, threads, [&](Index b) { BlockAttention<T>(layer, work.blocks[b], work.window).run(out); });
}

}  // namespace
}  // namespace baton
