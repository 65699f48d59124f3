// Linear layers with float weights. A panel has its biases as floats, and then its columns' weights for one step after
// another.
// A panel of Float8 ends with its columns' scales, for one block of inputs after another.
#pragma once

#include "panels.h"
#include "tile.h"

namespace baton {
namespace {

constexpr Index kBiasBytes = kWidth * sizeof(float);
constexpr int kScaleShift = 7;  // a scale is for 128 inputs, or for all

// A Float8 weight that `load_shifted` reads. Not for Intel's processors, which multiply subnormals very slowly.
enum class ShiftedFloat8 : std::int8_t {};

template <class T>
constexpr bool kIsShifted = false;
template <>
constexpr bool kIsShifted<ShiftedFloat8> = true;

inline float widen(ShiftedFloat8 x) { return shifted_float8(Bits{std::uint32_t(x) << 20})[0] * kShiftedUnit; }

template <class T>
struct Panels {
  static constexpr Index kStepBytes = kWidth * kDepth<T> * sizeof(T);
  char* start;
  Index steps, blocks, bytes, count;  // all but the last are of one panel

  explicit Panels(const Packed& packed)
      : start(packed.panels),
        steps(ceil_div(packed.inputs, kDepth<T>)),
        blocks(kIsFloat8<T> ? ceil_div(steps, packed.group_size) : 0),
        bytes((1 + blocks) * kBiasBytes + steps * kStepBytes),
        count(panel_count(packed)) {}

  float* biases(Index panel) const { return reinterpret_cast<float*>(start + panel * bytes); }
  T* weights(Index panel) const { return reinterpret_cast<T*>(start + panel * bytes + kBiasBytes); }

  Index block_of(Index input) const { return blocks > 1 ? input >> kScaleShift : 0; }

  float* scales(const T* weights, Index input) const {
    return reinterpret_cast<float*>(const_cast<T*>(weights) + steps * kWidth) + block_of(input) * kWidth;
  }

  // Where a column's weights start. Those of each step are kWidth * kDepth further on.
  T* column(Index panel, Index column) const { return weights(panel) + place_in_step(column); }

  static Index place_in_step(Index column) {
    return (kIsBfloat16<T> && !kPaired<T>) || kIsShifted<T> ? deinterleaved(column) : column * kDepth<T>;
  }

  // One step's weights, without their scales.
  BATON_INLINE static Wide load_step(const T* weights, Index step) {
    if constexpr (kPaired<T>) {
      return load_wide(reinterpret_cast<const float*>(weights) + step * kWidth);
    } else if constexpr (kIsShifted<T>) {
      return load_shifted(weights + step * kWidth);
    } else {
      return load_wide(weights + step * kWidth);
    }
  }

  // Calls add(sums, first, count) to add the products of all steps to `totals`. Steps that share scales are summed
  // first, and scaled together.
  template <int InFlight, int Rows, class Add>
  BATON_INLINE void add_all(Wide (&totals)[InFlight][Rows], const T* const (&weights)[InFlight], Add add) const {
    if constexpr (!kIsFloat8<T>) return add(totals, 0, steps);
    for (Index first = 0; first < steps; first += 1 << kScaleShift) {
      Wide sums[InFlight][Rows] = {};
      add(sums, first, min(1 << kScaleShift, steps - first));
#pragma GCC unroll 16
      for (int n = 0; n < InFlight * Rows; ++n) {
        Wide& total = totals[n / Rows][n % Rows];
        total = multiply_add(sums[n / Rows][n % Rows], load_wide(scales(weights[n / Rows], first)), total);
      }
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
        const Index row = row_at(packed, {panel, column});
        if (row < 0) continue;
        if (source.bias) panels.biases(panel)[column] = source.bias[row];
        if constexpr (kIsFloat8<T>) {
          const float scale = static_cast<const float*>(source.scales)[row * panels.blocks + panels.block_of(first)];
          panels.scales(panels.weights(panel), first)[column] = scale * (kIsShifted<T> ? kShiftedUnit : kUnit<T>);
        }
        const T* from = static_cast<const T*>(source.weight) + row * inputs;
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
  const auto [panel, column] = place_of(packed, row);
  const T* from = panels.column(panel, column);
  for (Index i = 0; i < packed.inputs; ++i) {
    out[i] = widen(from[panels.offset(i)]);
    if constexpr (kIsFloat8<T>) out[i] *= panels.scales(panels.weights(panel), i)[column];
  }
}

template <int Rows>
BATON_INLINE inline void save_tile(const Packed& packed, Index panel, Wide (&sums)[Rows], const GemmArgs& args,
                                   Index first_row) {
  Wide spilled[Rows];  // so that `sums` needs no address, and stays in registers
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) spilled[r] = sums[r];
  save_sums(packed, panel, spilled, args, first_row, Rows);
}

// In pairs of bfloat16, an odd number of cache lines spreads rows over the cache.
template <class T>
Index prepared_size(const Packed& packed) {
  return kPaired<T> ? (ceil_div(packed.inputs, kWidth) | 1) * kLanes : packed.inputs;
}

inline void pair_inputs(const Packed& packed, const float* x, float* pairs) {
  for (Index i = 0; i < packed.inputs; i += kWidth) {
    const Wide values = load_wide(x + i, packed.inputs - i);
    save(pairs + i / 2, narrow_bfloat16(values.first, values.second));
  }
}

inline void enlarge_inputs(const Packed& packed, const float* x, float* larger) {
  for (Index i = 0, inputs = packed.inputs; i < inputs; ++i) larger[i] = x[i] * kShiftedUnit;
}

// Weights that a tile asks for as it goes, so that memory is busy while it computes.
struct Prefetch {
  const char* next;
  Index stride;
};

template <class T, int Rows>
__attribute__((noinline)) void linear_tile(const Packed& packed, const Panels<T>& panels, Index panel,
                                           const GemmArgs& args, Index first_row, Prefetch ahead) {
  const Index x_stride = prepared_size<T>(packed);
  const float* x = args.x + first_row * x_stride;
  Wide totals[1][Rows];
#pragma GCC unroll 16
  for (Wide& total : totals[0]) total = load_wide(panels.biases(panel));
  const T* const weights[] = {panels.weights(panel)};
  panels.add_all(totals, weights, [&](Wide(&sums)[1][Rows], Index first, Index count) BATON_INLINE {
    const auto left = [&](int r, Index k) BATON_INLINE { return x[r * x_stride + first + k]; };
    const auto right = [&](Index k) BATON_INLINE {
      prefetch(ahead.next, Panels<T>::kStepBytes);
      ahead.next += ahead.stride;
      return panels.load_step(weights[0], first + k);
    };
    // In order, a row's sum is the same in any batch. Only Float8 comes from memory faster than one row can add it so.
    accumulate<kPaired<T>>(sums[0], count, left, right, /*in_order=*/!kIsFloat8<T> || packed.batch_invariant);
  });
  save_tile(packed, panel, totals[0], args, first_row);
}

// For so few rows that memory is the limit, and registers are to spare: it reads several distant panels at once.
template <class T, int Rows>
__attribute__((noinline)) void linear_in_flight(const Packed& packed, const Panels<T>& panels, Index first,
                                                Index panel_stride, const GemmArgs& args) {
  constexpr int kInFlight = panels_in_flight(Rows);
  const Index x_stride = prepared_size<T>(packed);
  const float* x = args.x;
  Wide totals[kInFlight][Rows];
  const T* weights[kInFlight];
#pragma GCC unroll 16
  for (int s = 0; s < kInFlight; ++s) {
    const Index panel = min(first + s * panel_stride, panels.count - 1);
    weights[s] = panels.weights(panel);
#pragma GCC unroll 16
    for (Wide& total : totals[s]) total = load_wide(panels.biases(panel));
  }
  panels.add_all(totals, weights, [&](Wide(&sums)[kInFlight][Rows], Index first_step, Index count) BATON_INLINE {
    for (Index k = first_step; k < first_step + count; ++k) {
#pragma GCC unroll 16
      for (int s = 0; s < kInFlight; ++s) {
        const char* here = reinterpret_cast<const char*>(weights[s]) + k * panels.kStepBytes;
        prefetch(here + kPrefetchBytes / kInFlight, panels.kStepBytes);
        add_products<kPaired<T>>(sums[s], panels.load_step(weights[s], k),
                                 [&](int r) BATON_INLINE { return x[r * x_stride + k]; });
      }
    }
  });
#pragma GCC unroll 16
  for (int s = 0; s < kInFlight; ++s) {
    const Index panel = first + s * panel_stride;
    if (panel < panels.count) save_tile(packed, panel, totals[s], args, 0);
  }
}

template <class T>
TaskPartition divide(const Packed& packed, Index rows) {
  const Panels<T> panels(packed);
  return {panels.count, panels.bytes, rows, prepared_size<T>(packed)};
}

template <class T>
Index task_count(const Packed& packed, Index rows) {
  return divide<T>(packed, rows).tasks;
}

template <class T>
void run_task(const Packed& packed, const GemmArgs& args, Index task) {
  const Panels<T> panels(packed);
  const TaskPartition partition = divide<T>(packed, args.rows);
  const TaskTile tile = partition.tile(task);
  for (Index panel = tile.first_panel; panel < tile.end_panel; ++panel) {
    if (partition.in_flight > 1) {
      with_rows<kInFlightSums / 2>(tile.rows, 0, [&](Index, auto few) {
        linear_in_flight<T, decltype(few)::value>(packed, panels, panel, partition.panel_stride, args);
      });
      continue;
    }
    // A lone tile fetches just ahead of itself. Several share out the next panel.
    const Index tiles = ceil_div(tile.rows, kTileRows);
    const char* start = panels.start + panel * panels.bytes;
    Prefetch ahead{start + (tiles == 1 ? kPrefetchBytes : panels.bytes), ceil_div(panels.kStepBytes, tiles)};
    for_each_tile(tile.rows, [&](Index first, auto tile_rows) {
      linear_tile<T, decltype(tile_rows)::value>(packed, panels, panel, args, tile.first_row + first, ahead);
      ahead.next += ahead.stride * panels.steps;
    });
  }
}

template <class T>
constexpr LinearKernels kLinear{
    packed_bytes<T>,  pack<T>,       unpack_row<T>, kPaired<T> ? pair_inputs : kIsShifted<T> ? enlarge_inputs : nullptr,
    prepared_size<T>, task_count<T>, run_task<T>,
};

}  // namespace
}  // namespace baton
