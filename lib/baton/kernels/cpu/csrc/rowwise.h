// The kernels that treat each token by itself.
#pragma once

#include "pages.h"

namespace baton {
namespace {

inline float sum_of_squares(const float* x, Index size) {
  Vec squares{};
  for (Index i = 0; i < size; i += kLanes) {
    const Vec values = load(x + i, size - i);
    squares = multiply_add(values, values, squares);
  }
  return sum_lanes(squares);
}

inline void normalize(const float* x, Norm norm, Index size, float* out) {
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, size) / size + norm.eps);
  for (Index i = 0; i < size; ++i) out[i] = x[i] * scale * norm.weight[i];
}

void add_norm(float* residual, const float* update, float update_scale, Norm norm, Index rows, Index size, float* out,
              int threads) {
  for_each_row(rows, size, threads, [=](Index row) {
    float* sum = residual + row * size;
    if (update) {
      for (Index i = 0; i < size; ++i) sum[i] += update_scale * update[row * size + i];
    }
    normalize(sum, norm, size, out + row * size);
  });
}

void mul_sigmoid(float* x, const float* gate, Index rows, Index size, int threads) {
  for_each_row(rows, size, threads, [=](Index row) {
    for (Index i = row * size, end = i + size; i < end; i += kLanes) {
      save(x + i, times_sigmoid(load(x + i, end - i), load(gate + i, end - i)), end - i);
    }
  });
}

inline void rotate(float* __restrict head, const float* __restrict angles, Index half) {
  for (Index i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i], cos = angles[i], sin = angles[half + i];
    head[i] = first * cos - second * sin;
    head[half + i] = second * cos + first * sin;
  }
}

// Applies any norms and rotation in place, and writes keys and values to their slots.
template <class T>
void store(const Layer& layer, Rotary rotary, Norm query_norm, Norm key_norm, int threads) {
  const Pages<T> pages(layer);
  for_each_row(layer.tokens, pages.qkv_stride, threads, [&](Index token) {
    const Index size = pages.head_size, slot = layer.slots[token];
    float* row = layer.qkv + token * pages.qkv_stride;
    for (Index head = 0; head < pages.heads + pages.kv_heads; ++head) {
      const Norm norm = head < pages.heads ? query_norm : key_norm;
      if (norm.weight) normalize(row + head * size, norm, size, row + head * size);
      rotate(row + head * size, rotary.table + layer.sequence_positions[token] * rotary.size, rotary.size / 2);
    }
    // In the row as in the page, the value heads follow the key heads.
    for (Index head = 0; head < pages.planes * pages.kv_heads; ++head) {
      const float* from = row + (pages.heads + head) * size;
      T* to = pages.key(slot / pages.page_size, slot % pages.page_size) + head * pages.head_stride;
      const float factor = 1 / (head < pages.kv_heads ? layer.scales.keys : layer.scales.values);
      for (Index i = 0; i < size; ++i) to[i] = narrow<T>(from[i] * factor);
    }
  });
}

}  // namespace
}  // namespace baton
