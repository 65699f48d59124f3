// What all linear layers share. A weight is packed into panels, each of which is read from start to end. A panel's
// kWidth columns are rows of the weight. A gated panel is half gate and half up.
#pragma once

#include "vectors.h"

namespace baton {
namespace {

constexpr Index kInputBlockBytes = 192 << 10;  // of activations, which stay in L2 while the panels pass
constexpr Index kTaskBytes = 32 << 10;         // of weights
// The panels that a core reads at once, and how far ahead it fetches in all. On Zen 3, three panels come a quarter
// faster than one. On Zen 5, one that is fetched further ahead comes about 5% faster than three.
constexpr int kMaxInFlight = kLanes == 16 ? 1 : 3;
constexpr Index kPrefetchBytes = kLanes == 16 ? 4 << 10 : 2 << 10;
constexpr int kInFlightSums = 5;  // panels times rows. With more, GCC spills registers.

inline Index panel_outputs(const Packed& packed) { return packed.gated ? kLanes : kWidth; }

inline Index panel_count(const Packed& packed) {
  return packed.gated ? ceil_div(packed.outputs, kLanes) : ceil_div(packed.outputs, kWidth);
}

struct Place {
  Index panel, column;
};

inline Place place_of(const Packed& packed, Index row) {
  const Index up = row / packed.outputs, output = row % packed.outputs, each = panel_outputs(packed);
  return {output / each, output % each + up * each};
}

// -1 for what pads the last panel.
inline Index row_at(const Packed& packed, Place place) {
  const Index each = panel_outputs(packed), output = place.panel * each + place.column % each;
  return output < packed.outputs ? place.column / each * packed.outputs + output : -1;
}

// How many panels are read at once. With few rows memory is the limit, and their sums fit in registers.
constexpr int panels_in_flight(Index rows) { return max(1, min(kInFlightSums / rows, kMaxInFlight)); }

// One task's share of a GEMM.
struct TaskTile {
  Index first_row, rows, first_panel, end_panel;
};

// A GEMM's tasks. With several panels in flight, a task also takes those that are `panel_stride` further on.
struct TaskPartition {
  Index rows, in_flight, panel_stride, block_rows, task_panels, block_tasks, tasks;

  TaskPartition(Index panels, Index panel_bytes, Index rows, Index row_floats)
      : rows(rows), in_flight(panels_in_flight(rows)), panel_stride(ceil_div(panels, in_flight)), block_rows(rows) {
    task_panels = ceil_div(kTaskBytes, in_flight * panel_bytes);
    tasks = block_tasks = ceil_div(panel_stride, task_panels);
    if (rows <= 8 * kTileRows) return;
    const Index most_rows = max(kInputBlockBytes / (row_floats * sizeof(float)), 8 * kTileRows);
    block_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileRows);
    tasks *= ceil_div(rows, block_rows);
  }

  TaskTile tile(Index task) const {
    const Index first_row = task / block_tasks * block_rows, first_panel = task % block_tasks * task_panels;
    return {first_row, min(block_rows, rows - first_row), first_panel, min(first_panel + task_panels, panel_stride)};
  }
};

BATON_INLINE inline Vec apply_gate(const Activation& activation, Vec gate, Vec up) {
  if (activation.kind == Activation::kClampedSwiGlu) {
    const Vec limit = splat(activation.limit);
    gate = smaller(limit, gate);
    return times_sigmoid(gate, gate * activation.alpha) * (larger(-limit, smaller(limit, up)) + 1);
  }
  // For GELU, t is 2 * sqrt(2 / pi) * (x + 0.044715 x^3).
  const bool gelu = activation.kind == Activation::kGeluTanh;
  return times_sigmoid(gate, gelu ? gate * (1.5957691f + 0.07135481f * gate * gate) : gate) * up;
}

// Adds the addend to a panel's sums for some rows, applies the activation, and stores the results.
__attribute__((noinline)) void save_sums(const Packed& packed, Index panel, const Wide* sums, const GemmArgs& args,
                                         Index first_row, Index rows) {
  const Index outputs = packed.outputs, first = panel * panel_outputs(packed), left = outputs - first;
  const Activation activation = packed.activation;
  const bool gated = packed.gated;
  const float* addend = args.addend;
  float* out = args.out + first;
  for (Index row = first_row; row < first_row + rows; ++row) {
    Wide sum = *sums++;
    if (addend) {
      const float* from = addend + row * outputs * (1 + gated) + first;
      sum = sum + Wide{load(from, left), gated ? load(from + outputs, left) : load(from + kLanes, left - kLanes)};
    }
    if (gated) {
      save(out + row * outputs, apply_gate(activation, sum.first, sum.second), left);
      continue;
    }
    if (activation.kind == Activation::kRelu2) {
      const Wide positive{larger(Vec{}, sum.first), larger(Vec{}, sum.second)};
      sum = positive * positive;
    }
    save(out + row * outputs, sum, left);
  }
}

}  // namespace
}  // namespace baton
