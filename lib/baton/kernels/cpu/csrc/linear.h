// Linear layers. A weight is packed into panels of kWidth columns, each of which a tile reads from start to end: its
// biases as floats, and then its columns' weights for one step after another. A gated panel is half gate and half up.
// A panel of Float8 ends with its columns' scales, for one block of inputs after another.
#pragma once

#include "tile.h"

namespace baton {
namespace {

constexpr Index kBiasBytes = kWidth * sizeof(float);
constexpr int kScaleShift = 7;                 // a scale is for 128 inputs
constexpr Index kInputBlockBytes = 192 << 10;  // of activations, which stay in L2 while the panels pass
constexpr Index kTaskBytes = 32 << 10;         // of weights
constexpr Index kPrefetchBytes = 2 << 10;
constexpr int kMostStreams =
    3;  // of weights that a core reads at once. On Zen 3, three come a quarter faster than one.

template <class T>
struct Panels {
  static constexpr Index kStepBytes = kWidth * kDepth<T> * sizeof(T);
  char* start;
  Index steps, blocks, bytes, outputs, count;  // all but the last are of one panel

  explicit Panels(const Packed& packed)
      : start(packed.panels),
        steps(ceil_div(packed.inputs, kDepth<T>)),
        blocks(kIsFloat8<T> ? ceil_div(steps, 1 << kScaleShift) : 0),
        bytes((1 + blocks) * kBiasBytes + steps * kStepBytes),
        outputs(packed.gated ? kLanes : kWidth),
        count(ceil_div(packed.outputs, outputs)) {}

  float* biases(Index panel) const { return reinterpret_cast<float*>(start + panel * bytes); }
  T* weights(Index panel) const { return reinterpret_cast<T*>(start + panel * bytes + kBiasBytes); }

  float* scales(const T* weights, Index input) const {
    return reinterpret_cast<float*>(const_cast<T*>(weights) + steps * kWidth) + (input >> kScaleShift) * kWidth;
  }

  // Where a column's weights start. Those of each step are kWidth * kDepth further on.
  T* column(Index panel, Index column) const {
    if (kIsBfloat16<T> && !kPaired<T>) column = column % kLanes * 2 + column / kLanes;  // as `load_wide` parts them
    return weights(panel) + column * kDepth<T>;
  }

  // One step's weights.
  BATON_INLINE Wide load_step(const T* weights, Index step) const {
    if constexpr (kPaired<T>) {
      return load_wide(reinterpret_cast<const float*>(weights) + step * kWidth);
    } else if constexpr (kIsFloat8<T>) {
      return load_wide(weights + step * kWidth) * load_wide(scales(weights, step));
    } else {
      return load_wide(weights + step * kWidth);
    }
  }

  static Index offset(Index input) { return input / kDepth<T> * kDepth<T> * kWidth + input % kDepth<T>; }
};

template <class T>
Index packed_bytes(const Packed& packed) {
  const Panels<T> panels(packed);
  return panels.count * panels.bytes;
}

// The memory is zeroed, and what pads the last panel and the last step stays so.
template <class T>
void pack(const Packed& packed, const Unpacked& source, int threads) {
  constexpr Index kStretch = 1 << kScaleShift;  // of inputs: so much of a panel stays in L1
  const Panels<T> panels(packed);
  const Index inputs = packed.inputs;
  parallel_for(panels.count, threads, [&](Index panel) {
    for (Index first = 0; first < inputs; first += kStretch) {
      const Index end = min(first + kStretch, inputs);
      for (Index column = 0; column < kWidth; ++column) {
        const Index output = panel * panels.outputs + column % panels.outputs;
        if (output >= packed.outputs) continue;
        const bool up = column >= panels.outputs;
        if (source.bias) panels.biases(panel)[column] = source.bias[up * packed.outputs + output];
        if constexpr (kIsFloat8<T>) {
          const float scale = source.scales[(up * packed.outputs + output) * panels.blocks + first / kStretch];
          panels.scales(panels.weights(panel), first)[column] = scale * kUnit<T>;
        }
        const T* from = static_cast<const T*>(up ? source.up : source.weight) + output * inputs;
        T* to = panels.column(panel, column);
#pragma GCC unroll 8
        for (Index i = first; i < end; ++i) to[panels.offset(i)] = from[i];
      }
    }
  });
}

template <class T>
void unpack_row(const Packed& packed, Index row, float* out) {
  const Panels<T> panels(packed);
  const Index up = row / packed.outputs, output = row % packed.outputs;  // up's rows follow the gate's
  const Index panel = output / panels.outputs, column = output % panels.outputs + up * panels.outputs;
  const T* from = panels.column(panel, column);
  for (Index i = 0; i < packed.inputs; ++i) {
    out[i] = widen(from[panels.offset(i)]);
    if constexpr (kIsFloat8<T>) out[i] *= panels.scales(panels.weights(panel), i)[column];
  }
}

// Both activations are x * sigmoid(t). For SiLU t is x, and for GELU it is 2 * sqrt(2 / pi) * (x + 0.044715 x^3).
inline Vec activate(Vec x, bool gelu) {
  const Vec t = gelu ? x * (1.5957691f + 0.07135481f * x * x) : x;
  return x / (1 + exp2(smaller(splat(126), t * -kLog2E)));
}

// Where some rows of a product go, and what is added to them first.
struct Results {
  float* out;
  const float* addend;

  Results from_row(const Packed& packed, Index row) const {
    return {out + row * packed.outputs, addend ? addend + row * packed.outputs * (1 + packed.gated) : nullptr};
  }
};

template <int Rows>
BATON_INLINE inline void save_tile(const Packed& packed, Index first, Wide (&sums)[Rows], Results results) {
  const Index outputs = packed.outputs;
  const bool gated = packed.gated;
  float* out = results.out;
  if (results.addend) {
    const Index second = gated ? outputs : kLanes, left = outputs - first;
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const float* from = results.addend + r * outputs * (1 + gated) + first;
      sums[r] = sums[r] + Wide{load(from, left), load(from + second, gated ? left : left - kLanes)};
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    float* to = out + r * outputs + first;
    if (gated) {
      save(to, activate(sums[r].first, packed.gelu) * sums[r].second, outputs - first);
    } else {
      save(to, sums[r], outputs - first);
    }
  }
}

// Weights that a tile asks for as it goes, so that memory is busy while it computes.
struct Prefetch {
  const char* next;
  Index stride;
};

template <class T, int Rows>
__attribute__((noinline)) void linear_tile(const Packed& packed, const Panels<T>& panels, Index panel, const float* x,
                                           Index x_stride, Results out, Prefetch ahead) {
  Wide sums[Rows];
#pragma GCC unroll 16
  for (Wide& sum : sums) sum = load_wide(panels.biases(panel));
  const T* weights = panels.weights(panel);
  const auto left = [&](int r, Index k) BATON_INLINE { return x[r * x_stride + k]; };
  accumulate<kPaired<T>>(sums, panels.steps, left, [&](Index k) BATON_INLINE {
    prefetch(ahead.next, Panels<T>::kStepBytes);
    ahead.next += ahead.stride;
    return panels.load_step(weights, k);
  });
  save_tile(packed, panel * panels.outputs, sums, out);
}

// For so few rows that memory is the limit, and registers are to spare: each tile reads several distant panels at once.
template <class T, int Rows>
void linear_streams(const Packed& packed, const float* x, Index x_stride, Results out, int threads) {
  constexpr int kStreams = kTileRows / Rows < kMostStreams ? kTileRows / Rows : kMostStreams;
  const Panels<T> panels(packed);
  const Index apart = ceil_div(panels.count, kStreams);
  parallel_for(apart, threads, [&](Index first) {
    Wide sums[kStreams][Rows];
    const T* weights[kStreams];
#pragma GCC unroll 16
    for (int s = 0; s < kStreams; ++s) {
      const Index panel = min(first + s * apart, panels.count - 1);
      weights[s] = panels.weights(panel);
#pragma GCC unroll 16
      for (Wide& sum : sums[s]) sum = load_wide(panels.biases(panel));
    }
    for (Index k = 0, steps = panels.steps; k < steps; ++k) {
#pragma GCC unroll 16
      for (int s = 0; s < kStreams; ++s) {
        const char* here = reinterpret_cast<const char*>(weights[s]) + k * panels.kStepBytes;
        prefetch(here + kPrefetchBytes / kStreams, panels.kStepBytes);
        add_products<kPaired<T>>(sums[s], panels.load_step(weights[s], k),
                                 [&](int r) BATON_INLINE { return x[r * x_stride + k]; });
      }
    }
#pragma GCC unroll 16
    for (int s = 0; s < kStreams; ++s) {
      const Index panel = first + s * apart;
      if (panel < panels.count) save_tile(packed, panel * panels.outputs, sums[s], out);
    }
  });
}

// Rounds `x` to pairs of bfloat16, in rows that are `stride` apart.
inline const float* pair_inputs(const float* x, Index rows, Index inputs, Index stride, int threads) {
  float* pairs = scratch(Scratch::kJob, rows * stride);
  for_each_row(rows, inputs, threads, [&](Index row) {
    for (Index i = 0; i < inputs; i += kWidth) {
      const Wide values = load_wide(x + row * inputs + i, inputs - i);
      save(pairs + row * stride + i / 2, narrow_bfloat16(values.first, values.second));
    }
  });
  return pairs;
}

template <class T>
void linear(const Packed& packed, const float* x, const float* addend, Index rows, float* to, int threads) {
  if (rows == 0) return;
  const Results out{to, addend};
  const Panels<T> panels(packed);
  Index x_stride = packed.inputs;
  if constexpr (kPaired<T>) {
    x_stride = (ceil_div(panels.steps, kLanes) | 1) * kLanes;  // an odd number of lines spreads rows over the cache
    x = pair_inputs(x, rows, packed.inputs, x_stride, threads);
  }
  if (2 * rows <= kTileRows) {
    return with_rows<kTileRows / 2>(
        rows, 0, [&](Index, auto few) { linear_streams<T, decltype(few)::value>(packed, x, x_stride, out, threads); });
  }
  const Index most_rows = max(kInputBlockBytes / (x_stride * sizeof(float)), 8 * kTileRows);
  const Index block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileRows);
  const Index task_panels = ceil_div(kTaskBytes, panels.bytes), block_tasks = ceil_div(panels.count, task_panels);

  parallel_for(ceil_div(rows, block_rows) * block_tasks, threads, [&](Index task) {
    const Index first_row = task / block_tasks * block_rows, count = min(block_rows, rows - first_row);
    const Index first_panel = task % block_tasks * task_panels, tiles = ceil_div(count, kTileRows);
    for (Index panel = first_panel; panel < min(first_panel + task_panels, panels.count); ++panel) {
      // A lone tile fetches just ahead of itself. Several share out the next panel.
      const char* start = panels.start + panel * panels.bytes;
      Prefetch ahead{start + (tiles == 1 ? kPrefetchBytes : panels.bytes), ceil_div(panels.kStepBytes, tiles)};
      for_each_tile(count, [&](Index first, auto tile_rows) {
        const Index row = first_row + first;
        linear_tile<T, decltype(tile_rows)::value>(packed, panels, panel, x + row * x_stride, x_stride,
                                                   out.from_row(packed, row), ahead);
        ahead.next += ahead.stride * panels.steps;
      });
    }
  });
}

}  // namespace
}  // namespace baton
