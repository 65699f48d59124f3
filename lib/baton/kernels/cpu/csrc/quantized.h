// Linear layers with int8, int4 or fp4 weights, and activations at about the precision of float32.
//
// Every row takes the same arithmetic, so its result does not depend on the other rows.
#pragma once

#include "quantized_panels.h"

namespace baton {
namespace {

constexpr Index kSharingRows = 16;  // rows that share one unpacked block

// Keeps loads through the pointer in their loop. GCC would move them out, to more registers than there are.
template <class T>
BATON_INLINE inline T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// A block is `Size` inputs.
template <Element E, int Size>
class ExactLinear : public QuantizedPanels<E> {
  using Base = QuantizedPanels<E>;
  using Base::packed_, Base::groups_at_, Base::bytes_, Base::count_, Base::start, Base::finish;
  using Block = Dot<E, Size>;
  using Inputs = typename Block::Inputs;
  static constexpr Index kBlockBytes = Size / kWordCodes<E> * sizeof(WideBits);

 public:
  explicit ExactLinear(const Packed& packed) : Base(packed, Size) {}

  // An odd number of cache lines spreads rows over the cache.
  static Index prepared_size(const Packed& packed) {
    return (ceil_div(ceil_div(packed.inputs, Size) * sizeof(Inputs), kCacheLine) | 1) * (kCacheLine / sizeof(float));
  }

  static void prepare(const Packed& packed, const float* x, float* prepared) {
    Inputs* to = reinterpret_cast<Inputs*>(prepared);
    const float times = scale_unit(packed);
    for_each_block<Size>(x, packed.inputs, [&](const float* block) { Block::prepare(block, times, to++); });
  }

  TaskPartition divide(Index rows) const { return {count_, bytes_, rows, prepared_size(packed_)}; }

  void run_task(const GemmArgs& args, Index task) const {
    const TaskPartition partition = divide(args.rows);
    const TaskTile tile = partition.tile(task);
    for (Index panel = tile.first_panel; panel < tile.end_panel; ++panel) {
      const Index in_flight = min(partition.in_flight, ceil_div(count_ - panel, partition.panel_stride));
      if (args.rows == 1) {
        // The formats that need the most arithmetic for each byte get a loop that need not ask for their scales' type.
        constexpr ScaleType kUsual = Size == 16 ? ScaleType::kE4M3 : ScaleType::kE8M0;
        if (E == Element::kFp4 && packed_.scale_type == kUsual) {
          multiply_one(args, panel, partition.panel_stride, [] { return kUsual; });
        } else {
          multiply_one(args, panel, partition.panel_stride, [type = packed_.scale_type] { return type; });
        }
        continue;
      }
      const Index step = ceil_div(tile.rows, ceil_div(tile.rows, kSharingRows));
      for (Index row = 0; row < tile.rows; row += step) {
        multiply(args, tile.first_row + row, min(step, tile.rows - row), panel, in_flight, partition.panel_stride);
      }
    }
  }

 private:
  BATON_INLINE static Wide add_block(Wide sum, Wide products, const Inputs& inputs, Wide zeros, Wide scales) {
    const Wide centred = multiply_add(products, twice(splat(inputs.unit)), zeros * twice(splat(inputs.minus_sum)));
    return multiply_add(centred, scales, sum);
  }

  // One row, times kMaxInFlight panels at `panel_stride`.
  template <class GetType>
  __attribute__((noinline)) void multiply_one(const GemmArgs& args, Index panel, Index panel_stride,
                                              GetType type) const {
    const ExactLinear self = *this;  // a copy, which no store can change
    const char* groups[kMaxInFlight];
    for (int s = 0; s < kMaxInFlight; ++s) groups[s] = start(min(panel + s * panel_stride, count_ - 1)) + groups_at_;
    Wide sums[kMaxInFlight] = {};
    const Inputs* x = reinterpret_cast<const Inputs*>(args.x);
    for (Index group = 0, at = self.codes_at_, end = self.bytes_ - self.groups_at_; group < end; ++x) {
#pragma GCC unroll 4
      for (int s = 0; s < kMaxInFlight; ++s) {
        const char *codes = groups[s] + at, *own = groups[s] + group;
        prefetch(codes + kBlockBytes + kPrefetchBytes / kMaxInFlight, kBlockBytes + kCacheLine);
        const Inputs& inputs = *opaque(x);
        const Wide products = Block::multiply([&](int k) BATON_INLINE { return Block::unpack(codes, k); }, inputs);
        sums[s] = add_block(sums[s], products, inputs, self.zeros(own), load_scales(own, type()));
      }
      at += kBlockBytes;
      if (at == group + self.group_bytes_) group = at, at += self.codes_at_;
    }
#pragma GCC unroll 4
    for (int s = 0; s < kMaxInFlight; ++s) {
      Wide sum{sums[s].first, sums[s].second};
      if (panel + s * panel_stride < count_) finish(args, 0, 1, panel + s * panel_stride, &sum);
    }
  }

  // `rows` rows, times `in_flight` panels at `panel_stride`. Their product is at most kSharingRows.
  __attribute__((noinline)) void multiply(const GemmArgs& args, Index first_row, Index rows, Index panel,
                                          Index in_flight, Index panel_stride) const {
    const ExactLinear self = *this;
    const Index x_stride = prepared_size(packed_) * sizeof(float), stride_bytes = panel_stride * bytes_;
    const Index ahead = kPrefetchBytes / in_flight + kBlockBytes;
    const char* x = reinterpret_cast<const char*>(args.x) + first_row * x_stride;
    const char* group = start(panel) + groups_at_;
    Wide sums[kSharingRows];
    for (Index i = 0; i < in_flight * rows; ++i) sums[i] = Wide{};
    for (Index g = 0; g < self.groups_; ++g, group += self.group_bytes_) {
      for (Index at = self.codes_at_; at < self.group_bytes_; at += kBlockBytes, x += sizeof(Inputs)) {
#pragma GCC unroll 1
        for (Index s = 0; s < in_flight; ++s) {
          const char* own = group + s * stride_bytes;
          prefetch(own + at + ahead, kBlockBytes + kCacheLine);
          self.share_block(own, own + at, x, x_stride, rows, sums + s * rows);
        }
      }
    }
    for (Index s = 0; s < in_flight; ++s) finish(args, first_row, rows, panel + s * panel_stride, sums + s * rows);
  }

  BATON_INLINE void share_block(const char* group, const char* codes, const char* x, Index x_stride, Index rows,
                                Wide* sums) const {
    typename Block::Step steps[Block::kSteps];
#pragma GCC unroll 32
    for (int k = 0; k < Block::kSteps; ++k) steps[k] = Block::unpack(codes, k);
    const Wide block_zeros = this->zeros(group), scales = load_scales(group, packed_.scale_type);
#pragma GCC unroll 1
    for (Index r = 0; r < rows; ++r, x += x_stride) {
      const Inputs& inputs = *reinterpret_cast<const Inputs*>(x);
      const auto unpacked = [all = opaque(steps)](int k) BATON_INLINE {
        return typename Block::Step{all[k].first, all[k].second};  // GCC would copy a whole struct in pieces
      };
      sums[r] = add_block(sums[r], Block::multiply(unpacked, inputs), inputs, block_zeros, scales);
    }
  }
};

}  // namespace
}  // namespace baton
