// Bfloat16 weights in about 12 bits, with no loss.
//
// A value's high byte has its sign and the upper 7 bits of its exponent, here called its range. Nearly all the weights
// of a panel lie in 8 adjacent ranges, so the high byte becomes a 4-bit code, and the low byte stays as it is.
//
// The unit is a block: the 4 vectors that a plain panel (linear.h) has for 4 inputs. A coded block is 3 vectors, one
// of codes and two of low bytes. A block that has any value outside the panel's ranges stays plain, so zeros,
// outliers and NaN need no case of their own.
//
// A weight starts with the offset of each panel, and of their end. A panel has the high byte for each code, a bit for
// each block that is set if it is plain, any biases, and then its blocks.
#pragma once

#include "linear.h"

namespace baton {
namespace {

constexpr Index kBlockInputs = 4, kBlockVectors = 4;
constexpr Index kPlainBlockBytes = kBlockVectors * sizeof(Bits), kCodedBlockBytes = 3 * sizeof(Bits);
constexpr int kRanges = 128, kCodedRanges = 8, kCodes = 2 * kCodedRanges;

using Block = Bits[kBlockVectors];

// Reads a panel's blocks in order.
struct BlockReader {
  const std::uint8_t* header;
  const char* next;

  BATON_INLINE bool is_plain(Index block) const {
    return reinterpret_cast<const std::uint64_t*>(header + kCodes)[std::uint64_t(block) / 64] >> (block & 63) & 1;
  }

  // With `Ahead`, it also prefetches a block that is so many bytes further on.
  template <Index Ahead = 0>
  BATON_INLINE void read(Index block, Block& out) {
    const Bits* from = reinterpret_cast<const Bits*>(next);
    if constexpr (Ahead > 0) prefetch(next + Ahead, kCodedBlockBytes);
    if (__builtin_expect(is_plain(block), 0)) {
      if constexpr (Ahead > 0) __builtin_prefetch(next + Ahead + kCodedBlockBytes);
#pragma GCC unroll 4
      for (int v = 0; v < kBlockVectors; ++v) out[v] = from[v];
      next += kPlainBlockBytes;
      return;
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Bits high = look_up(header, from[0] >> 4 * half & 0x0f0f0f0f);
      out[2 * half] = interleave_bytes<0>(from[1 + half], high);
      out[2 * half + 1] = interleave_bytes<1>(from[1 + half], high);
    }
    next += kCodedBlockBytes;
  }
};

struct CompressedPanels {
  char* start;
  Index count, blocks, bias_offset, header_bytes;  // all but `count` are of one panel

  explicit CompressedPanels(const Packed& packed)
      : start(packed.panels),
        count(panel_count(packed)),
        blocks(packed.inputs / kBlockInputs),
        bias_offset(round_up(kCodes + ceil_div(blocks, 64) * sizeof(std::uint64_t), kCacheLine)),
        header_bytes(bias_offset + (packed.has_bias ? kBiasBytes : 0)) {}

  Index* offsets() const { return reinterpret_cast<Index*>(start); }
  Index offsets_bytes() const { return round_up((count + 1) * sizeof(Index), kCacheLine); }
  char* header(Index panel) const { return start + offsets()[panel]; }

  Wide biases(Index panel) const {
    return header_bytes > bias_offset ? load_wide(reinterpret_cast<float*>(header(panel) + bias_offset)) : Wide{};
  }

  BlockReader reader(Index panel) const {
    return {reinterpret_cast<std::uint8_t*>(header(panel)), header(panel) + header_bytes};
  }
};

// One panel's rows of a weight that is not yet packed, and the ranges that leave the fewest of its blocks plain.
// It holds this thread's Scratch::kTask.
class PanelEncoder {
 public:
  PanelEncoder(const Packed& packed, const Unpacked& source, Index panel)
      : panels_(packed),
        least_(reinterpret_cast<std::uint16_t*>(scratch(Scratch::kTask, packed.inputs))),
        most_(least_ + packed.inputs) {
    for (Index column = 0; column < kWidth; ++column) {
      // What pads the last panel repeats its first row, since zeros would have no code.
      const Index own = row_at(packed, {panel, column}), row = own < 0 ? row_at(packed, {panel, 0}) : own;
      rows_[column] = static_cast<const std::uint16_t*>(source.weight) + row * packed.inputs;
      biases_[column] = source.bias ? source.bias[row] : 0;
    }
    find_ranges(packed.inputs, least_, most_);
    choose_ranges();
  }

  Index bytes() const {
    const Index plain_blocks = panels_.blocks - coded_blocks_;
    return panels_.header_bytes + coded_blocks_ * kCodedBlockBytes + plain_blocks * kPlainBlockBytes;
  }

  // The memory is zeroed.
  void write(char* header) const {
    for (int code = 0; code < kCodes; ++code) header[code] = code / kCodedRanges << 7 | (first_ + code % kCodedRanges);
    std::memcpy(header + panels_.bias_offset, biases_, panels_.header_bytes - panels_.bias_offset);
    auto* plain_bits = reinterpret_cast<std::uint64_t*>(header + kCodes);
    Bits* to = reinterpret_cast<Bits*>(header + panels_.header_bytes);
    constexpr Index kGathered = 8;  // blocks: a cache line of each row
    for (Index first = 0; first < panels_.blocks; first += kGathered) {
      Block blocks[kGathered];
      const Index count = min(kGathered, panels_.blocks - first);
      gather(first, count, blocks);
      for (Index block = first; block < first + count; ++block) {
        if (least_[block] >= first_ && most_[block] < first_ + kCodedRanges) {
          encode(blocks[block - first], to);
          to += kCodedBlockBytes / sizeof(Bits);
        } else {
          plain_bits[block / 64] |= std::uint64_t(1) << block % 64;
          std::memcpy(to, blocks[block - first], kPlainBlockBytes);
          to += kBlockVectors;
        }
      }
    }
  }

 private:
  // First the least and the most magnitude of each input, and then the least and the most range of each block.
  __attribute__((noinline)) void find_ranges(Index inputs, std::uint16_t* __restrict least,
                                             std::uint16_t* __restrict most) const {
    constexpr int kRowsAtOnce = 8;
    for (Index i = 0; i < inputs; ++i) least[i] = 0xffff, most[i] = 0;
    for (int first = 0; first < kWidth; first += kRowsAtOnce) {
      for (Index i = 0; i < inputs; ++i) {
        std::uint16_t low = least[i], high = most[i];
#pragma GCC unroll 8
        for (int row = first; row < first + kRowsAtOnce; ++row) {
          const std::uint16_t magnitude = rows_[row][i] & 0x7fff;
          low = magnitude < low ? magnitude : low;
          high = magnitude > high ? magnitude : high;
        }
        least[i] = low, most[i] = high;
      }
    }
    for (Index block = 0, i = 0; i < inputs; ++block, i += kBlockInputs) {
      least[block] = min(min(least[i], least[i + 1]), min(least[i + 2], least[i + 3])) >> 8;
      most[block] = max(max(most[i], most[i + 1]), max(most[i + 2], most[i + 3])) >> 8;
    }
  }

  void choose_ranges() {
    // A block has codes if the first range is from its `most - 7` to its `least`.
    Index changes[kRanges + 1] = {};
    for (Index block = 0; block < panels_.blocks; ++block) {
      if (most_[block] - least_[block] >= kCodedRanges) continue;
      ++changes[max(most_[block] + 1 - kCodedRanges, 0)];
      --changes[least_[block] + 1];
    }
    for (Index first = 0, coded = 0; first + kCodedRanges <= kRanges; ++first) {
      coded += changes[first];
      if (coded > coded_blocks_) first_ = first, coded_blocks_ = coded;
    }
  }

  void gather(Index first, Index count, Block* blocks) const {
    constexpr int kStep = kDepth<Bfloat16>;
    for (Index column = 0; column < kWidth; ++column) {
      const std::uint16_t* from = rows_[column] + first * kBlockInputs;
      std::uint16_t* to = reinterpret_cast<std::uint16_t*>(blocks) + Panels<Bfloat16>::place_in_step(column);
#pragma GCC unroll 8
      for (Index i = 0; i < count * kBlockInputs; i += kStep) std::memcpy(to + i * kWidth, from + i, 2 * kStep);
    }
  }

  // The inverse of `BlockReader::read`.
  void encode(const Block& block, Bits* to) const {
    Bits codes{};
    for (int half = 0; half < 2; ++half) {
      const Bits first = block[2 * half], second = block[2 * half + 1];
      const Bits high = narrow_shorts(first >> 8 & 0x00ff00ff, second >> 8 & 0x00ff00ff);
      codes |= (((high & 0x7f7f7f7f) - first_ * 0x01010101) | (high & 0x80808080) >> 4) << 4 * half;
      to[1 + half] = narrow_shorts(first & 0x00ff00ff, second & 0x00ff00ff);
    }
    to[0] = codes;
  }

  const CompressedPanels panels_;
  std::uint16_t *least_, *most_;  // range of each block
  const std::uint16_t* rows_[kWidth];
  float biases_[kWidth];
  std::uint32_t first_ = 0;  // of the ranges that have codes
  Index coded_blocks_ = 0;
};

// Writes the offset of each panel and of their end, and returns the last.
inline Index place_panels(const Packed& packed, const Unpacked& source, int threads, Index* offsets) {
  const CompressedPanels panels(packed);
  offsets[0] = panels.offsets_bytes();
  parallel_for(panels.count, threads,
               [&](Index panel) { offsets[panel + 1] = PanelEncoder(packed, source, panel).bytes(); });
  for (Index panel = 0; panel < panels.count; ++panel) offsets[panel + 1] += offsets[panel];
  return offsets[panels.count];
}

inline Index measure_compressed(const Packed& packed, const Unpacked& source, int threads) {
  float* offsets = scratch(Scratch::kJob, CompressedPanels(packed).offsets_bytes() / sizeof(float));
  return place_panels(packed, source, threads, reinterpret_cast<Index*>(offsets));
}

inline Index compressed_bytes(const Packed& packed) {
  const CompressedPanels panels(packed);
  return panels.offsets()[panels.count];
}

inline void compress(const Packed& packed, const Unpacked& source, int threads) {
  const CompressedPanels panels(packed);
  place_panels(packed, source, threads, panels.offsets());
  parallel_for(panels.count, threads,
               [&](Index panel) { PanelEncoder(packed, source, panel).write(panels.header(panel)); });
}

inline void decompress_row(const Packed& packed, Index row, float* out) {
  const CompressedPanels panels(packed);
  const auto [panel, column] = place_of(packed, row);
  BlockReader reader = panels.reader(panel);
  Block block;
  const Bfloat16* from = reinterpret_cast<const Bfloat16*>(block) + Panels<Bfloat16>::place_in_step(column);
  for (Index b = 0; b < panels.blocks; ++b) {
    reader.read(b, block);
    for (Index i = 0; i < kBlockInputs; ++i) *out++ = widen(from[Panels<Bfloat16>::offset(i)]);
  }
}

}  // namespace
}  // namespace baton
