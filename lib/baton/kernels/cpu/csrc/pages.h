// Finding things in one layer of the pool, which is [pages, planes, kv_heads, page_size, head_size].
#pragma once

#include "vectors.h"

namespace baton {
namespace {

// Stands for the largest score until there is one. It is finite, so that subtracting it from a masked score is safe.
constexpr float kNoScore = -1e30f;

template <class T>
struct Pages : Shape {
  T* pool;
  Index head_stride, value_offset;  // from a key to that of the next head, and to its value
  Index page_stride, group, padded_size, qkv_stride;
  float scale;        // of scores, which are kept as powers of two
  float value_scale;  // of results

  explicit Pages(const Layer& layer)
      : Shape(layer.shape),
        pool(static_cast<T*>(layer.pool)),
        head_stride(page_size * head_size),
        value_offset((planes - 1) * kv_heads * head_stride),
        page_stride(planes * kv_heads * head_stride),
        group(heads / kv_heads),
        padded_size(round_up(head_size, kWidth)),
        qkv_stride((heads + planes * kv_heads) * head_size),
        scale(kLog2E / __builtin_sqrtf(head_size) * layer.scales.keys * kUnit<T>),
        value_scale(layer.scales.values * kUnit<T>) {}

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
