// Linear layers with int8, int4 or fp4 weights. A panel has its biases and its row scales as floats, if there are any.
// Then come its groups, each with its scales as they were stored, any zeros, and the codes of one block after another.
//
// Every row takes the same arithmetic, so its result does not depend on the other rows.
#pragma once

#include "blocks.h"
#include "panels.h"

namespace baton {
namespace {

constexpr Index kSharingRows = 16;  // rows that share one unpacked block

// Keeps loads through the pointer in their loop. GCC would move them out, to more registers than there are.
template <class T>
BATON_INLINE inline T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

inline Index scale_size(ScaleType type) {
  return type == ScaleType::kFloat32 ? 4 : type == ScaleType::kBfloat16 || type == ScaleType::kFloat16 ? 2 : 1;
}

// kWidth bytes, deinterleaved, each in the low bits of its lane.
BATON_INLINE inline WideBits load_bytes(const char* from) {
  const Bits pairs = extend_bytes(from);
  return {pairs & 0xff, pairs >> 16 & 0xff};
}

// Those in E4M3 come out too small, as `shifted_float8` says. Hardly any is subnormal.
BATON_INLINE inline Wide load_scales(const char* from, ScaleType type) {
  if (type == ScaleType::kE4M3) return load_shifted(from);
  if (type == ScaleType::kE8M0) {
    const Bits pairs = extend_bytes(from);
    return {(Vec)(pairs << 23 & 0x7f800000), (Vec)(pairs << 7 & 0x7f800000)};
  }
  if (type == ScaleType::kBfloat16) return load_wide(reinterpret_cast<const Bfloat16*>(from));
  if (type == ScaleType::kFloat16) return load_wide(reinterpret_cast<const Float16*>(from));
  return load_wide(reinterpret_cast<const float*>(from));
}

inline float scale_unit(const Packed& packed) { return packed.scale_type == ScaleType::kE4M3 ? kShiftedUnit : 1; }

// A block is `Size` inputs. A group is a whole number of blocks, or is all the inputs and is padded to that.
template <Element E, int Size>
class QuantizedPanels {
  using Block = Dot<E, Size>;
  using Inputs = typename Block::Inputs;
  static constexpr Index kBlockBytes = Size / kWordCodes<E> * sizeof(WideBits);
  static constexpr float kDefaultZero = E == Element::kInt8 ? 128 : E == Element::kInt4 ? 8 : kFp4Zero;

 public:
  explicit QuantizedPanels(const Packed& packed)
      : packed_(packed),
        groups_(packed.inputs / packed.group_size),
        group_blocks_(ceil_div(packed.group_size, Size)),
        groups_at_((packed.has_bias + packed.has_row_scales) * sizeof(Wide)),
        zeros_at_(kWidth * scale_size(packed.scale_type)),
        codes_at_(zeros_at_ + kWidth * packed.has_zeros),
        group_bytes_(codes_at_ + group_blocks_ * kBlockBytes),
        bytes_(groups_at_ + groups_ * group_bytes_),
        count_(panel_count(packed)) {}

  Index packed_bytes() const { return count_ * bytes_; }

  // An odd number of cache lines spreads rows over the cache.
  static Index prepared_size(const Packed& packed) {
    return (ceil_div(ceil_div(packed.inputs, Size) * sizeof(Inputs), kCacheLine) | 1) * (kCacheLine / sizeof(float));
  }

  static void prepare(const Packed& packed, const float* x, float* prepared) {
    Inputs* to = reinterpret_cast<Inputs*>(prepared);
    for (Index first = 0; first < packed.inputs; first += Size) {
      const float* from = x + first;
      float padded[Size];
      if (const Index left = packed.inputs - first; left < Size) {
        std::memset(padded, 0, sizeof padded);
        from = static_cast<float*>(std::memcpy(padded, from, left * sizeof(float)));
      }
      Block::prepare(from, scale_unit(packed), to++);
    }
  }

  void pack(const Unpacked& source, int threads) const {
    parallel_for(count_, threads, [&](Index panel) {
      for (Index column = 0; column < kWidth; ++column) {
        if (const Index row = row_at(packed_, {panel, column}); row >= 0) pack_row(source, row, start(panel), column);
      }
    });
  }

  void unpack_row(Index row, float* out) const {
    const auto [panel, column] = place_of(packed_, row);
    const auto own = [column = column](Wide all) {
      return (column < kLanes ? all.first : all.second)[column % kLanes];
    };
    for (Index g = 0; g < groups_; ++g) {
      const char* group = start(panel) + groups_at_ + g * group_bytes_;
      const float scale =
          own(load_scales(group, packed_.scale_type)) * scale_unit(packed_) * own(row_scales(start(panel)));
      const float zero = own(zeros(group));
      const auto* words = reinterpret_cast<const std::uint32_t*>(group + codes_at_) + column;
      for (Index i = 0; i < packed_.group_size; ++i) {
        const int code = words[i / kWordCodes<E> * kWidth] >> code_shift<E>(i % kWordCodes<E>) & kCodeMask;
        *out++ = ((E == Element::kFp4 ? kFp4Integers[code] : code) - zero) * scale;
      }
    }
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
  static constexpr std::uint32_t kCodeMask = (1 << kCodeBits<E>)-1;

  char* start(Index panel) const { return packed_.panels + panel * bytes_; }

  BATON_INLINE Wide zeros(const char* group) const {
    if (E == Element::kFp4 || !packed_.has_zeros) return twice(splat(kDefaultZero));
    const WideBits stored = load_bytes(group + zeros_at_);
    return {to_floats(stored.first), to_floats(stored.second)};
  }

  // They also make up for kFp4Integers, which are doubled, and for what `load_scales` leaves out.
  Wide row_scales(const char* panel) const {
    const float unit = (E == Element::kFp4 ? 0.5f : 1) * scale_unit(packed_);
    if (!packed_.has_row_scales) return twice(splat(unit));
    return load_wide(reinterpret_cast<const float*>(panel) + packed_.has_bias * kWidth) * twice(splat(unit));
  }

  void pack_row(const Unpacked& source, Index row, char* panel, Index column) const {
    float* floats = reinterpret_cast<float*>(panel) + column;
    if (source.bias) floats[0] = source.bias[row];
    if (source.row_scales) floats[packed_.has_bias * kWidth] = source.row_scales[row];
    const ScaleType type = packed_.scale_type;
    const Index size = scale_size(type), code_bytes = packed_.group_size * kCodeBits<E> / 8;
    const Index scale_at =
        size * (type == ScaleType::kFloat32 || type == ScaleType::kFloat16 ? column : deinterleaved(column));
    for (Index g = 0, number = row * groups_; g < groups_; ++g, ++number) {
      char* group = panel + groups_at_ + g * group_bytes_;
      for (Index i = 0; i < size; ++i) group[scale_at + i] = static_cast<const char*>(source.scales)[number * size + i];
      if (source.zeros) group[zeros_at_ + deinterleaved(column)] = source.zeros[number];
      const char* codes = static_cast<const char*>(source.weight) + number * code_bytes;
      auto* words = reinterpret_cast<std::uint32_t*>(group + codes_at_) + column;
      for (Index i = 0; i < code_bytes; i += 4, words += kWidth) {
        std::uint32_t word = 0;
        i + 4 <= code_bytes ? std::memcpy(&word, codes + i, 4) : std::memcpy(&word, codes + i, code_bytes - i);
        *words = alternate(word);
      }
    }
  }

  // From codes in order to the order of `code_shift`: the middle bytes swap, and then each half's middle nibbles.
  static std::uint32_t alternate(std::uint32_t word) {
    word = (word & 0xff0000ff) | (word << 8 & 0x00ff0000) | (word >> 8 & 0x0000ff00);
    return E == Element::kInt8 ? word : (word & 0xf00ff00f) | (word << 4 & 0x0f000f00) | (word >> 4 & 0x00f000f0);
  }

  BATON_INLINE static Wide add_block(Wide sum, Wide products, const Inputs& inputs, Wide zeros, Wide scales) {
    const Wide centred = multiply_add(products, twice(splat(inputs.unit)), zeros * twice(splat(inputs.minus_sum)));
    return multiply_add(centred, scales, sum);
  }

  void finish(const GemmArgs& args, Index first_row, Index rows, Index panel, Wide* sums) const {
    const Wide bias = packed_.has_bias ? load_wide(reinterpret_cast<const float*>(start(panel))) : Wide{};
    const Wide scales = row_scales(start(panel));
    for (Index r = 0; r < rows; ++r) sums[r] = multiply_add(sums[r], scales, bias);
    save_sums(packed_, panel, sums, args, first_row, rows);
  }

  // One row, times kMaxInFlight panels at `panel_stride`.
  template <class GetType>
  __attribute__((noinline)) void multiply_one(const GemmArgs& args, Index panel, Index panel_stride,
                                              GetType type) const {
    const QuantizedPanels self = *this;  // a copy, which no store can change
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
    const QuantizedPanels self = *this;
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
    const Wide block_zeros = zeros(group), scales = load_scales(group, packed_.scale_type);
#pragma GCC unroll 1
    for (Index r = 0; r < rows; ++r, x += x_stride) {
      const Inputs& inputs = *reinterpret_cast<const Inputs*>(x);
      const auto unpacked = [all = opaque(steps)](int k) BATON_INLINE {
        return typename Block::Step{all[k].first, all[k].second};  // GCC would copy a whole struct in pieces
      };
      sums[r] = add_block(sums[r], Block::multiply(unpacked, inputs), inputs, block_zeros, scales);
    }
  }

  const Packed packed_;
  const Index groups_, group_blocks_, groups_at_;  // of a panel
  const Index zeros_at_, codes_at_, group_bytes_;  // of a group
  const Index bytes_, count_;
};

template <Element E, int Size, class Panels = QuantizedPanels<E, Size>>
constexpr LinearKernels kQuantized{
    [](const Packed& packed) { return Panels(packed).packed_bytes(); },
    [](const Packed& packed, const Unpacked& source, int threads) { Panels(packed).pack(source, threads); },
    [](const Packed& packed, Index row, float* out) { Panels(packed).unpack_row(row, out); },
    Panels::prepare,
    Panels::prepared_size,
    [](const Packed& packed, Index rows) { return Panels(packed).divide(rows).tasks; },
    [](const Packed& packed, const GemmArgs& args, Index task) { Panels(packed).run_task(args, task); },
};

}  // namespace
}  // namespace baton
