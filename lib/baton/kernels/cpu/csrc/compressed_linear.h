// Linear layers with the weights of compressed.h. Each sum is added up in the order of its inputs, so a row's result is
// that of linear.h to the bit, in any batch.
#pragma once

#include "compressed.h"

namespace baton {
namespace {

constexpr Index kBlockSteps = kBlockInputs / kDepth<Bfloat16>;
constexpr Index kChunkBlocks = 160;                   // 40 KiB when decompressed
constexpr int kFewRows = kLanes == 16 ? kTileRows : 4;  // the most whose sums leave registers for a block

BATON_INLINE inline Wide step_of(const Block& block, Index step) {
  return Panels<Bfloat16>::load_step(reinterpret_cast<const Bfloat16*>(block), step);
}

// Adds one block's products. `x` is at the block's first step.
template <int Rows>
BATON_INLINE inline void add_block(Wide (&sums)[Rows], const Block& block, const float* x, Index x_stride) {
#pragma GCC unroll 4
  for (Index k = 0; k < kBlockSteps; ++k, ++x) {
    if constexpr (Rows > 2) asm("" : "+r"(x));  // Otherwise GCC takes a register for each step of each row.
    add_products<kPaired<Bfloat16>>(sums, step_of(block, k), [&](int r) BATON_INLINE { return x[r * x_stride]; });
  }
}

// For so few rows that memory is the limit. As in linear.h, it may read several distant panels at once.
template <int Rows>
__attribute__((noinline)) void multiply_few(const Packed& packed, const CompressedPanels& panels, Index first,
                                            Index panel_stride, const GemmArgs& args) {
  constexpr int kInFlight = panels_in_flight(Rows);
  const Index x_stride = prepared_size<Bfloat16>(packed);
  Wide totals[kInFlight][Rows];
  BlockReader readers[kInFlight];
#pragma GCC unroll 16
  for (int s = 0; s < kInFlight; ++s) {
    const Index panel = min(first + s * panel_stride, panels.count - 1);
    readers[s] = panels.reader(panel);
#pragma GCC unroll 16
    for (Wide& total : totals[s]) total = panels.biases(panel);
    prefetch(panels.header(panel) + kPrefetchBytes / kInFlight, panels.header_bytes);
  }
  const float* x = args.x;
  for (Index b = 0, blocks = panels.blocks; b < blocks; ++b, x += kBlockSteps) {
#pragma GCC unroll 16
    for (int s = 0; s < kInFlight; ++s) {
      Block block;
      readers[s].template read<kPrefetchBytes / kInFlight>(b, block);
      add_block(totals[s], block, x, x_stride);
    }
  }
#pragma GCC unroll 16
  for (int s = 0; s < kInFlight; ++s) {
    const Index panel = first + s * panel_stride;
    if (panel < panels.count) save_tile(packed, panel, totals[s], args, 0);
  }
}

// Some blocks of a panel, which the first tile of rows decompresses for the others.
struct InputChunk {
  Index first, count;
  Wide* steps;
  BlockReader reader;
  Prefetch ahead;  // for each step
};

template <int Rows, bool Decompresses>
__attribute__((noinline)) void add_chunk(Wide* kept, const float* x, Index x_stride, InputChunk& chunk) {
  Wide sums[Rows];
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) sums[r] = kept[r];
  Wide* steps = chunk.steps;
  Prefetch ahead = chunk.ahead;
  const auto add_step = [&](Index k) BATON_INLINE {
    add_products<kPaired<Bfloat16>>(sums, steps[k], [&](int r) BATON_INLINE { return x[r * x_stride + k]; });
  };
  if constexpr (Decompresses) {
    BlockReader reader = chunk.reader;
    for (Index b = chunk.first, end = b + chunk.count; b < end; ++b, x += kBlockSteps, steps += kBlockSteps) {
      prefetch(ahead.next, kPlainBlockBytes / (kLanes / 8));
      ahead.next += ahead.stride * kBlockSteps;
      Block block;
      reader.read(b, block);
#pragma GCC unroll 4
      for (Index k = 0; k < kBlockSteps; ++k) steps[k] = step_of(block, k);
      if constexpr (Rows <= kFewRows) {
        add_block(sums, block, x, x_stride);
      } else {
#pragma GCC unroll 1
        for (Index k = 0; k < kBlockSteps; ++k) add_step(k);
      }
    }
    chunk.reader = reader;
  } else {
#pragma GCC unroll 2
    for (Index k = 0, end = chunk.count * kBlockSteps; k < end; ++k, ahead.next += ahead.stride) {
      __builtin_prefetch(ahead.next);
      add_step(k);
    }
  }
  chunk.ahead = ahead;
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) kept[r] = sums[r];
}

inline void multiply_many(const Packed& packed, const CompressedPanels& panels, Index panel, const GemmArgs& args,
                          const TaskTile& tile) {
  const Index x_stride = prepared_size<Bfloat16>(packed), tiles = ceil_div(tile.rows, kTileRows);
  const Index length = ceil_div(panels.blocks, ceil_div(panels.blocks, kChunkBlocks));
  auto* steps = reinterpret_cast<Wide*>(scratch(Scratch::kTask, (length * kBlockSteps + tile.rows) * kWidth));
  Wide* sums = steps + length * kBlockSteps;
  const Wide biases = panels.biases(panel);
  for (Index row = 0; row < tile.rows; ++row) sums[row] = biases;

  // The tiles share out the fetching of the next chunk, or of what lies just ahead if there are few of them.
  const Index stride = ceil_div(panels.header(panel + 1) - panels.header(panel), tiles * panels.blocks * kBlockSteps);
  const Index distance = length * kCodedBlockBytes * (tiles - 1) / tiles + kPrefetchBytes;
  for (InputChunk chunk{0, 0, steps, panels.reader(panel), {}}; chunk.first < panels.blocks; chunk.first += length) {
    chunk.count = min(length, panels.blocks - chunk.first);
    chunk.ahead = {chunk.reader.next + distance, stride};
    for_each_tile(tile.rows, [&](Index row, auto rows) {
      constexpr int kRows = decltype(rows)::value;
      const float* x = args.x + (tile.first_row + row) * x_stride + chunk.first * kBlockSteps;
      (row == 0 ? add_chunk<kRows, true> : add_chunk<kRows, false>)(sums + row, x, x_stride, chunk);
      // Storing results now lets their cache misses overlap with the next tile.
      if (chunk.first + length >= panels.blocks) {
        save_sums(packed, panel, sums + row, args, tile.first_row + row, kRows);
      }
    });
  }
}

inline void run_compressed_task(const Packed& packed, const GemmArgs& args, Index task) {
  const CompressedPanels panels(packed);
  const TaskPartition partition = divide<Bfloat16>(packed, args.rows);
  const TaskTile tile = partition.tile(task);
  for (Index panel = tile.first_panel; panel < tile.end_panel; ++panel) {
    if (args.rows > kFewRows) {
      multiply_many(packed, panels, panel, args, tile);
      continue;
    }
    with_rows<kFewRows>(args.rows, 0, [&](Index, auto few) {
      multiply_few<decltype(few)::value>(packed, panels, panel, partition.panel_stride, args);
    });
  }
}

constexpr LinearKernels kCompressed{compressed_bytes,          compress,
                                    decompress_row,            kLinear<Bfloat16>.prepare,
                                    prepared_size<Bfloat16>,   task_count<Bfloat16>,
                                    run_compressed_task,       measure_compressed};

}  // namespace
}  // namespace baton
