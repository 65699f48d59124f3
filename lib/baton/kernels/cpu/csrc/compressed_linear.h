// Linear layers with the weights of compressed.h. Each sum is added up in the order of its inputs, so a row's result is
// that of linear.h with `batch_invariant`, to the bit.
#pragma once

#include "compressed.h"

namespace baton {
namespace {

constexpr Index kBlockSteps = kBlockInputs / kDepth<Bfloat16>;
constexpr Index kStretchBlocks = 4096;

// Adds one block's products. `x` is at the block's first step.
template <int Rows>
BATON_INLINE inline void add_block(Wide (&sums)[Rows], const Block& block, const float* x, Index x_stride) {
  // With 16 registers, a block that stayed in them would push sums out.
  if constexpr (kLanes == 8 && Rows > 3) asm("" : "+m"(const_cast<Block&>(block)));
#pragma GCC unroll 4
  for (Index k = 0; k < kBlockSteps; ++k) {
    add_products<kPaired<Bfloat16>>(sums, Panels<Bfloat16>::load_step(reinterpret_cast<const Bfloat16*>(block), k),
                                    [&](int r) BATON_INLINE { return x[r * x_stride + k]; });
  }
}

// For rows that fit in one tile, where memory is the limit. As in linear.h, it may read several distant panels at once.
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
struct Stretch {
  Index first, count;
  Block* blocks;
  BlockReader reader;
  Prefetch ahead;
};

template <int Rows, bool Decompresses>
__attribute__((noinline)) void add_stretch(Wide* kept, const float* x, Index x_stride, Stretch& stretch) {
  Wide sums[Rows];
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) sums[r] = kept[r];
  auto [first, count, blocks, reader, ahead] = stretch;
  for (Index b = 0; b < count; ++b, x += kBlockSteps) {
    prefetch(ahead.next, Decompresses ? kCodedBlockBytes : kCodedBlockBytes / 2);
    ahead.next += ahead.stride;
    if constexpr (Decompresses) reader.read(first + b, blocks[b]);
    add_block(sums, blocks[b], x, x_stride);
  }
  stretch.reader = reader, stretch.ahead = ahead;
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) kept[r] = sums[r];
}

inline void multiply_many(const Packed& packed, const CompressedPanels& panels, Index panel, const GemmArgs& args,
                          const TaskTile& tile) {
  const Index x_stride = prepared_size<Bfloat16>(packed), length = ceil_div(panels.blocks, ceil_div(panels.blocks, kStretchBlocks));
  auto* blocks = reinterpret_cast<Block*>(
      scratch(Scratch::kTask, (length * sizeof(Block) + tile.rows * sizeof(Wide)) / sizeof(float)));
  Wide* sums = reinterpret_cast<Wide*>(blocks + length);
  const Wide biases = panels.biases(panel);
  for (Index row = 0; row < tile.rows; ++row) sums[row] = biases;

  // The tiles share out the fetching of the next stretch.
  const Index bytes = panels.header(panel + 1) - panels.header(panel), tiles = ceil_div(tile.rows, kTileRows);
  const Prefetch ahead{panels.header(panel) + length * kCodedBlockBytes + kPrefetchBytes, ceil_div(bytes, tiles * panels.blocks)};
  Stretch stretch{0, 0, blocks, panels.reader(panel), ahead};
  for (; stretch.first < panels.blocks; stretch.first += length) {
    stretch.count = min(length, panels.blocks - stretch.first);
    for_each_tile(tile.rows, [&](Index row, auto rows) {
      constexpr int kRows = decltype(rows)::value;
      const float* x = args.x + (tile.first_row + row) * x_stride + stretch.first * kBlockSteps;
      if constexpr (2 * kRows >= kTileRows) {
        (row == 0 ? add_stretch<kRows, true> : add_stretch<kRows, false>)(sums + row, x, x_stride, stretch);
      }
    });
  }
  save_sums(packed, panel, sums, args, tile.first_row, tile.rows);
}

inline void run_compressed_task(const Packed& packed, const GemmArgs& args, Index task) {
  const CompressedPanels panels(packed);
  const TaskPartition partition = divide<Bfloat16>(packed, args.rows);
  const TaskTile tile = partition.tile(task);
  for (Index panel = tile.first_panel; panel < tile.end_panel; ++panel) {
    if (args.rows > kTileRows) {
      multiply_many(packed, panels, panel, args, tile);
      continue;
    }
    with_rows<kTileRows>(args.rows, 0, [&](Index, auto few) {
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
