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
  float largest[kWidth], total[kWidth];  // of the scores, and of the weights
  std::int32_t positions[kWidth];        // ascending: spare lanes repeat the last query
  std::int32_t heads[kWidth];
  const float* sources[kWidth];
  float* results[kWidth];
  float* queries;  // [steps, kWidth]
  float* values;   // [padded_size, kWidth] weighted sums
};

template <class T>
class BlockAttention {
 public:
  BlockAttention(const Layer& layer, const QueryBlock& block, const AttentionWork& work, float* out)
      : pages_(layer, work),
        block_(block),
        window_(work.window),
        size_(pages_.padded_size),
        steps_(size_ / kDepth<T>),
        panel_count_(ceil_div(block.end_row - block.first_row, kWidth)) {
    const Index staged = kPrefillKeys * steps_, panel_floats = (steps_ + size_) * kWidth;
    const Index all_panels = panel_count_ * (panel_floats + sizeof(QueryPanel) / sizeof(float));
    keys_ = scratch(Scratch::kTask, 2 * staged + kPrefillKeys * kWidth + all_panels);
    values_ = keys_ + staged;
    scores_ = values_ + staged;
    float* unused = scores_ + kPrefillKeys * kWidth;
    panels_ = reinterpret_cast<QueryPanel*>(unused + panel_count_ * panel_floats);
    for (Index p = 0; p < panel_count_; ++p, unused += panel_floats) {
      panels_[p].queries = unused;
      panels_[p].values = unused + steps_ * kWidth;
      place(panels_[p], block.first_row + p * kWidth, layer, out);
    }
  }

  void run() {
    for (Index p = 0; p < panel_count_; ++p) start(panels_[p], panels_[min(p + 1, panel_count_ - 1)]);
    const Index end = end_key(panels_[panel_count_ - 1]);
    for (Index first = first_key(panels_[0]); first < end; first += kPrefillKeys) {
      stage(first, end);
      for (Index p = 0; p < panel_count_; ++p) {
        QueryPanel& panel = panels_[p];
        const Index count = round_up(min(kPrefillKeys, end_key(panel) - first), kDepth<T>);
        if (count <= 0 || first + count <= first_key(panel)) continue;
        score(panel, count);
        pages_.cap(scores_, count * kWidth);
        mask(panel, first, count);
        add_values(panel, count, weigh(panel, count));
      }
    }
    for (Index p = 0; p < panel_count_; ++p) finish(panels_[p]);
  }

 private:
  Index first_key(const QueryPanel& panel) const { return max(panel.positions[0] + 1 - window_, 0); }
  Index end_key(const QueryPanel& panel) const { return panel.positions[kWidth - 1] + 1; }

  void place(QueryPanel& panel, Index row, const Layer& layer, float* out) const {
    Index token = row / pages_.group, member = row % pages_.group;
    for (Index lane = 0; lane < kWidth; ++lane) {
      const Index head = block_.kv_head * pages_.group + member;
      panel.positions[lane] = layer.positions[token];
      panel.heads[lane] = head;
      panel.sources[lane] = layer.qkv + token * pages_.qkv_stride + head * pages_.head_size;
      panel.results[lane] = out + (token * pages_.heads + head) * pages_.head_size;
      if (++row < block_.end_row && ++member == pages_.group) ++token, member = 0;
    }
  }

  void start(QueryPanel& panel, const QueryPanel& next) const {
    save(panel.largest, twice(splat(kNoScore)));
    save(panel.total, Wide{});
    std::memset(panel.values, 0, size_ * kWidth * sizeof(float));
    for (Index lane = 0; lane < kWidth; ++lane) {
      prefetch(next.sources[lane], pages_.head_size);
      prefetch(panel.results[lane], pages_.head_size);
      for (Index i = 0; i < size_; i += kWidth) {
        const Wide query = load_wide(panel.sources[lane] + i, pages_.head_size - i) * twice(splat(pages_.scale));
        float words[kWidth];
        if constexpr (kPaired<T>) {
          save(words, narrow_bfloat16(query.first, query.second));
        } else {
          save(words, to_stored_order<T>(query));
        }
        float* to = panel.queries + i / kDepth<T> * kWidth + lane;
#pragma GCC unroll 32
        for (int j = 0; j < kWidth / kDepth<T>; ++j) to[j * kWidth] = words[j];
      }
    }
  }

  // Copies keys and values out of their pages, as `accumulate` wants its left operand.
  void stage(Index first, Index end) {
    constexpr int kAhead = 16;
    const T* rows[kPrefillKeys + kAhead];
    pages_.locate(block_.pages, first, end, rows);
    const Index to_key = block_.kv_head * pages_.head_stride, to_value = to_key + pages_.value_offset;
    const Index count = round_up(min(kPrefillKeys, end - first), kDepth<T>), size = size_, steps = steps_;
    const Index head_size = pages_.head_size;
    float *keys = keys_, *values = values_;
    for (Index k = 0; k < count; k += kDepth<T>) {
      for_each_stretch(head_size, [&](Index i, Index width) BATON_INLINE {
        for (int j = 0; j < kDepth<T>; ++j) {
          prefetch(rows[k + j + kAhead] + to_key + i, kWidth);
          prefetch(rows[k + j + kAhead] + to_value + i, kWidth);
        }
        Wide value = load_wide(rows[k] + to_value + i, width);
        if constexpr (kPaired<T>) {
          // Scores sum along a head, which is how the pool pairs keys. Values sum over positions.
          for (Index j = k; j < k + 2; ++j) save(keys + j * steps + i / 2, load(rows[j] + to_key + i, width / 2));
          const Wide next = load_wide(rows[k + 1] + to_value + i, width);
          value = {pair_bfloat16(value.first, next.first), pair_bfloat16(value.second, next.second)};
        } else {
          save(keys + k * steps + i, load_wide(rows[k] + to_key + i, width));
        }
        save(values + k / kDepth<T> * size + i, value);
      });
    }
  }

  __attribute__((noinline)) void score(const QueryPanel& panel, Index count) {
    const Index steps = steps_;
    const float* queries = panel.queries;
    for_each_tile(count, [&](Index first, auto rows) BATON_INLINE {
      constexpr int kRows = decltype(rows)::value;
      const float* keys = keys_ + first * steps;
      float* scores = scores_ + first * kWidth;
      Wide sums[kRows] = {};
      const auto left = [&](int r, Index k) BATON_INLINE { return keys[r * steps + k]; };
      const auto right = [&](Index k) BATON_INLINE { return load_wide(queries + k * kWidth); };
      accumulate<kPaired<T>>(sums, steps, left, right);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) save(scores + r * kWidth, sums[r]);
    });
  }

  void mask(const QueryPanel& panel, Index first, Index count) {
    // A later key's distance wraps around, to beyond any window.
    const std::uint32_t window = min(window_, end_key(panel));
    const Index first_shared = end_key(panel) - window, last_shared = panel.positions[0];
    if (first >= first_shared && first + count - 1 <= last_shared) return;
    for (Index key = first; key < first + count; ++key) {
      if (first_shared <= key && key <= last_shared) continue;
      for (int lane = 0; lane < kWidth; lane += kLanes) {
        float* scores = scores_ + (key - first) * kWidth + lane;
        save(scores,
             (Bits)load(panel.positions + lane) - std::uint32_t(key) < window ? load(scores) : splat(-kInfinity));
      }
    }
  }

  // Turns the scores into weights, and returns the factors by which earlier weights shrink.
  __attribute__((noinline)) Wide weigh(QueryPanel& panel, Index count) {
    float* scores = scores_;
    Wide largest = load_wide(panel.largest);
    for (Index k = 0; k < count; ++k) {
      const Wide row = load_wide(scores + k * kWidth);
      largest = {larger(largest.first, row.first), larger(largest.second, row.second)};
    }
    const auto weight_of = [&](const float* from) BATON_INLINE {
      return Wide{exp2(load(from) - largest.first), exp2(load(from + kLanes) - largest.second)};
    };
    const Wide shrink = weight_of(panel.largest);
    Wide total = load_wide(panel.total) * shrink;
    for (Index k = 0; k < count; k += kDepth<T>) {
      Wide weights = weight_of(scores + k * kWidth);
      total = total + weights;
      if constexpr (kPaired<T>) {
        const Wide next = weight_of(scores + (k + 1) * kWidth);
        total = total + next;
        weights = {pair_bfloat16(weights.first, next.first), pair_bfloat16(weights.second, next.second)};
      }
      save(scores + k / kDepth<T> * kWidth, weights);
    }
    save(panel.largest, largest);
    save(panel.total, total);
    return shrink;
  }

  __attribute__((noinline)) void add_values(QueryPanel& panel, Index count, const Wide& shrink) {
    const Index size = size_;
    const float* weights = scores_;
    for_each_tile(size, [&](Index first, auto rows) BATON_INLINE {
      constexpr int kRows = decltype(rows)::value;
      const float* values = values_ + first;
      float* kept = panel.values + first * kWidth;
      Wide sums[kRows];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) sums[r] = load_wide(kept + r * kWidth) * shrink;
      const auto left = [&](int r, Index k) BATON_INLINE { return values[k * size + r]; };
      const auto right = [&](Index k) BATON_INLINE { return load_wide(weights + k * kWidth); };
      accumulate<kPaired<T>>(sums, count / kDepth<T>, left, right);
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) save(kept + r * kWidth, sums[r]);
    });
  }

  void finish(const QueryPanel& panel) const {
    for (Index lane = 0; lane < kWidth; ++lane) {
      const Wide scale = twice(splat(pages_.result_scale(panel.heads[lane], panel.largest[lane], panel.total[lane])));
      for (Index i = 0; i < size_; i += kWidth) {
        float words[kWidth];
#pragma GCC unroll 32
        for (int j = 0; j < kWidth; ++j) words[j] = panel.values[(i + j) * kWidth + lane];
        save(panel.results[lane] + i, from_stored_order<T>(load_wide(words) * scale), pages_.head_size - i);
      }
    }
  }

  const Pages<T> pages_;
  const QueryBlock& block_;
  const Index window_, size_, steps_, panel_count_;
  float* keys_;    // [kPrefillKeys, steps]
  float* values_;  // [kPrefillKeys / kDepth, size]
  float* scores_;  // [kPrefillKeys, kWidth] of one panel, and then its weights
  QueryPanel* panels_;
};

template <class T>
void attend_blocks(const Layer& layer, const AttentionWork& work, float* out, int threads) {
  parallel_for(work.block_count, threads,
               [&](Index b) { BlockAttention<T>(layer, work.blocks[b], work, out).run(); });
}

}  // namespace
}  // namespace baton
