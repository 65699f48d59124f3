// Linear layers with int8, int4 or fp4 weights and dynamically quantized activations (W8A8 and W4A8).
//
// Each block of a row's inputs is rounded to integers with one scale. A block's products are summed exactly, and the
// blocks are added in order. So a row's result does not depend on the other rows, or on the tile that computes it.
#pragma once

#include "integer_dot.h"
#include "quantized_panels.h"
#include "tile.h"

namespace baton {
namespace {

constexpr int kIntegerTileRows = 4;  // Eight sums hide the latency. With AVX-512, six rows are no faster.

// A block is `Size` inputs.
template <Element E, int Size, class Dot>
class IntegerLinear : public QuantizedPanels<E, Dot::kDepth> {
  using Base = QuantizedPanels<E, Dot::kDepth>;
  using Base::packed_, Base::groups_at_, Base::zeros_at_, Base::codes_at_, Base::group_bytes_, Base::bytes_;
  using Base::count_, Base::start, Base::finish;
  using Input = typename Dot::Input;
  static constexpr int kWordSteps = kWordCodes<E> / Dot::kDepth, kWords = Size / kWordCodes<E>;
  static constexpr Index kBlockBytes = kWords * sizeof(WideBits);

  struct Block {
    Input integers[Size];
    float unit;               // what the integer 1 stands for
    std::uint32_t minus_sum;  // of the integers. Where the weight has no zeros, it is multiplied by the default one.
  };

 public:
  explicit IntegerLinear(const Packed& packed) : Base(packed, Size) {}

  // An odd number of cache lines spreads rows over the cache.
  static Index prepared_size(const Packed& packed) {
    return (ceil_div(ceil_div(packed.inputs, Size) * sizeof(Block), kCacheLine) | 1) * (kCacheLine / sizeof(float));
  }

  static void prepare(const Packed& packed, const float* x, float* prepared) {
    const float times = scale_unit(packed) / Dot::kLargest;
    const int zero = packed.has_zeros ? 1 : Base::kDefaultZero;
    Block* to = reinterpret_cast<Block*>(prepared);
    for_each_block<Size>(x, packed.inputs, [&](const float* block) { quantize(block, times, zero, to++); });
  }

  TaskPartition divide(Index rows) const { return {count_, bytes_, rows, prepared_size(packed_)}; }

  void run_task(const GemmArgs& args, Index task) const {
    const TaskPartition partition = divide(args.rows);
    const TaskTile tile = partition.tile(task);
    const Index tiles = ceil_div(tile.rows, kIntegerTileRows);
    for (Index panel = tile.first_panel; panel < tile.end_panel; ++panel) {
      if (partition.in_flight > 1) {
        with_rows<kInFlightSums / 2>(tile.rows, 0, [&](Index, auto count) {
          constexpr int kRows = decltype(count)::value, kInFlight = panels_in_flight(kRows);
          multiply<kInFlight, kRows>(args, 0, panel, partition.panel_stride, kPrefetchBytes / kInFlight, 1);
        });
        continue;
      }
      for (Index i = 0, row = tile.first_row, end = row + tile.rows; i < tiles; ++i) {
        // A lone tile fetches just ahead of itself. Several share out the next panel.
        const Index rows = ceil_div(end - row, tiles - i);
        const Index ahead = tiles == 1 ? kPrefetchBytes : bytes_ + bytes_ * i / tiles;
        with_rows<kIntegerTileRows>(rows, row, [&](Index first, auto count) {
          multiply<1, decltype(count)::value>(args, first, panel, 0, ahead, tiles);
        });
        row += rows;
      }
    }
  }

 private:
  static void quantize(const float* __restrict x, float times, int zero, Block* __restrict to) {
    const float largest = largest_magnitude<Size>(x), factor = Dot::kLargest / largest;
    std::uint32_t sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < Size; ++i) {
      const std::int32_t integer = nearest_integer(x[i] * factor);
      sum += integer;
      to->integers[i] = integer;
    }
    to->unit = largest * times;
    to->minus_sum = -sum * zero;
  }

  BATON_INLINE static Bits unpack(Bits words, int step) {
    if constexpr (kWordSteps == 1) return words;
    constexpr std::uint32_t kMask = ((1u << kCodeBits<E>)-1) * (Dot::kDepth == 4 ? 0x01010101 : 0x00010001);
    const Bits codes = words >> step * kCodeBits<E> & kMask;
#ifdef BATON_INTEGER_DOT
    if constexpr (E == Element::kFp4) return look_up(kFp4Integers, codes);
#endif
    return codes;
  }

  // `Rows` rows, times `InFlight` panels at `panel_stride`. It fetches from `ahead` on, at 1 / `tiles` of its own pace.
  template <int InFlight, int Rows>
  __attribute__((noinline)) void multiply(const GemmArgs& args, Index first_row, Index panel, Index panel_stride,
                                          Index ahead, Index tiles) const {
    const Index x_stride = prepared_size(packed_) * sizeof(float);
    const Index zeros_at = zeros_at_, codes_at = codes_at_, group_bytes = group_bytes_, end = bytes_ - groups_at_;
    const Index word_fetch = tiles == 1 ? sizeof(WideBits) : ceil_div(sizeof(WideBits), tiles);
    const Index header_fetch = tiles == 1 ? codes_at : ceil_div(codes_at, tiles);
    const ScaleType scale_type = packed_.scale_type;
    const bool has_zeros = E != Element::kFp4 && packed_.has_zeros;
    const char* x = reinterpret_cast<const char*>(args.x) + first_row * x_stride;
    const char* groups[InFlight];
    for (int s = 0; s < InFlight; ++s) groups[s] = start(min(panel + s * panel_stride, count_ - 1)) + groups_at_;
    Wide totals[InFlight][Rows] = {};

    for (Index group = 0, at = codes_at; group < end; x += sizeof(Block)) {
      const auto block = [&](int r) -> const Block& { return *reinterpret_cast<const Block*>(x + r * x_stride); };
#pragma GCC unroll 4
      for (int s = 0; s < InFlight; ++s) {
        const char *own = groups[s] + group, *codes = groups[s] + at;
        // Calls body(r, what the zeros take from that row's sums).
        const auto for_each_offset = [&](auto body) BATON_INLINE {
          if (has_zeros) {
            const WideBits zeros = load_bytes(own + zeros_at);
#pragma GCC unroll 16
            for (int r = 0; r < Rows; ++r) {
              body(r, {zeros.first * block(r).minus_sum, zeros.second * block(r).minus_sum});
            }
          } else {
#pragma GCC unroll 16
            for (int r = 0; r < Rows; ++r) body(r, {Bits{} + block(r).minus_sum, Bits{} + block(r).minus_sum});
          }
        };
        WideBits sums[Rows];
        for_each_offset([&](int r, WideBits offset) BATON_INLINE {
          sums[r] = {Dot::begin(offset.first), Dot::begin(offset.second)};
        });
#pragma GCC unroll 32
        for (int word = 0; word < kWords; ++word) {
          prefetch(groups[s] + ahead + word * word_fetch, sizeof(WideBits));
          add_word(sums, load_words(codes, word), x + word * kWordCodes<E> * sizeof(Input), x_stride);
        }
        for_each_offset([&](int r, WideBits offset) BATON_INLINE {
          sums[r] = {Dot::end(sums[r].first, offset.first), Dot::end(sums[r].second, offset.second)};
        });
        const Wide scales = load_scales(own, scale_type);
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) {
          const Wide products{to_floats(sums[r].first), to_floats(sums[r].second)};
          totals[s][r] = multiply_add(products * twice(splat(block(r).unit)), scales, totals[s][r]);
        }
      }
      at += kBlockBytes, ahead += kWords * word_fetch;
      if (at == group + group_bytes) {
        for (int s = 0; s < InFlight; ++s) prefetch(groups[s] + ahead, sizeof(WideBits));
        group = at, at += codes_at, ahead += header_fetch;
      }
    }
#pragma GCC unroll 4
    for (int s = 0; s < InFlight; ++s) {
      Wide spilled[Rows];  // so that `totals` needs no address
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) spilled[r] = {totals[s][r].first, totals[s][r].second};
      if (panel + s * panel_stride < count_) finish(args, first_row, Rows, panel + s * panel_stride, spilled);
    }
  }

  template <int Rows>
  BATON_INLINE static void add_word(WideBits (&sums)[Rows], WideBits words, const char* x, Index x_stride) {
#pragma GCC unroll 4
    for (int step = 0; step < kWordSteps; ++step) {
      const WideBits codes{unpack(words.first, step), unpack(words.second, step)};
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) {
        const Bits inputs = Bits{} + reinterpret_cast<const std::uint32_t*>(x + r * x_stride)[step];
        sums[r] = {Dot::add(sums[r].first, codes.first, inputs), Dot::add(sums[r].second, codes.second, inputs)};
      }
    }
  }
};

}  // namespace
}  // namespace baton
