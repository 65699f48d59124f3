// Finding things in one layer of the pool, which is [pages, planes, kv_heads, page_size, head_size].
#pragma once

#include "vectors.h"

namespace baton {
namespace {

// Stands for the largest score until there is one. It is finite, so that subtracting it from a masked score is safe.
constexpr float kNoScore = -1e30f;

// cap * tanh(scores / cap). Near 0 a series gives it, since 1 - 2 / (e^2x + 1) would lose digits there.
inline Vec soft_capped(Vec scores, float cap) {
  const Vec x = scores / cap, square = x * x;
  const Vec near = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  const Vec far = 1 - 2 / (exp2(smaller(splat(126), x * (2 * kLog2E))) + 1);
  return cap * (square < 0.09f ? near : far);
}

template <class T>
struct Pages : Shape {
  T* pool;
  Index head_stride, value_offset;  // from a key to that of the next head, and to its value
  Index page_stride, group, padded_size, qkv_stride;
  float scale;        // of scores, which are kept as powers of two
  float value_scale;  // of results
  float soft_cap;     // in the units of scores
  const float* sinks;

  explicit Pages(const Layer& layer, const AttentionWork& work = {})
      : Shape(layer.shape),
        pool(static_cast<T*>(layer.pool)),
        head_stride(page_size * head_size),
        value_offset((planes - 1) * kv_heads * head_stride),
        page_stride(planes * kv_heads * head_stride),
        group(heads / kv_heads),
        padded_size(round_up(head_size, kWidth)),
        qkv_stride((heads + planes * kv_heads) * head_size),
        scale(kLog2E / __builtin_sqrtf(head_size) * layer.scales.keys * kUnit<T>),
        value_scale(layer.scales.values * kUnit<T>),
        soft_cap(work.soft_cap * kLog2E),
        sinks(work.sinks) {}

  // What a head's weighted sum of values is multiplied by, given its largest score and the total of its weights.
  float result_scale(Index head, float largest, float total) const {
    if (sinks) total += exp2(smaller(splat(126), splat(sinks[head] * kLog2E - largest)))[0];
    return value_scale / total;
  }

  void cap(float* scores, Index count) const {
    if (soft_cap == 0) return;
    for (Index i = 0; i < count; i += kLanes) save(scores + i, soft_capped(load(scores + i), soft_cap));
  }

  // The key of KV head 0.
  T* key(Index page, Index offset) const { return pool + page * page_stride + offset * head_size; }

  // The keys of positions from `first` on. The last before `end` repeats, so that nothing beyond it is ever read.
  template <int Count>
  void locate(const std::int32_t* table, Index first, Index end, const T* (&keys)[Count]) const {
    first = min(first, end - 1);
    Index page = first / page_size, offset = first % page_size;
    for (int i = 0; i < Count; ++i) {
      keys[i] = first + i < end ? key(table[page], offset) : keys[i - 1];
      if (++offset == page_size) ++page, offset = 0;
    }
  }
};

}  // namespace
}  // namespace baton
