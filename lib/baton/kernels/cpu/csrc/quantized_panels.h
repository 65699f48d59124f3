// How int8, int4 and fp4 weights are packed. A panel has its biases and its row scales as floats, if there are any.
// Then come its groups, each with its scales as they were stored, any zeros, and the codes of one block after another.
#pragma once

#include "blocks.h"
#include "panels.h"

namespace baton {
namespace {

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

// A group is a whole number of blocks of inputs, or is all the inputs and is padded to that.
// `Depth` is that of `code_shift`.
template <Element E, int Depth = kWordCodes<E> / 2>
class QuantizedPanels {
 public:
  static constexpr int kDefaultZero = E == Element::kInt8 ? 128 : E == Element::kInt4 ? 8 : kFp4Zero;

  QuantizedPanels(const Packed& packed, Index block_size)
      : packed_(packed),
        groups_(packed.inputs / packed.group_size),
        groups_at_((packed.has_bias + packed.has_row_scales) * sizeof(Wide)),
        zeros_at_(kWidth * scale_size(packed.scale_type)),
        codes_at_(zeros_at_ + kWidth * packed.has_zeros),
        group_bytes_(codes_at_ + round_up(packed.group_size, block_size) / kWordCodes<E> * sizeof(WideBits)),
        bytes_(groups_at_ + groups_ * group_bytes_),
        count_(panel_count(packed)) {}

  Index packed_bytes() const { return count_ * bytes_; }

  __attribute__((noinline)) void pack(const Unpacked& source, int threads) const {
    parallel_for(count_, threads, [&](Index panel) {
      for (Index column = 0; column < kWidth; ++column) {
        if (const Index row = row_at(packed_, {panel, column}); row >= 0) pack_row(source, row, start(panel), column);
      }
    });
  }

  __attribute__((noinline)) void unpack_row(Index row, float* out) const {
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
        const int code = words[i / kWordCodes<E> * kWidth] >> code_shift<E, Depth>(i % kWordCodes<E>) & kCodeMask;
        *out++ = ((E == Element::kFp4 ? kFp4Integers[code] : code) - zero) * scale;
      }
    }
  }

 protected:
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

  void finish(const GemmArgs& args, Index first_row, Index rows, Index panel, Wide* sums) const {
    const Wide bias = packed_.has_bias ? load_wide(reinterpret_cast<const float*>(start(panel))) : Wide{};
    const Wide scales = row_scales(start(panel));
    for (Index r = 0; r < rows; ++r) sums[r] = multiply_add(sums[r], scales, bias);
    save_sums(packed_, panel, sums, args, first_row, rows);
  }

  const Packed packed_;
  const Index groups_, groups_at_;                 // of a panel
  const Index zeros_at_, codes_at_, group_bytes_;  // of a group
  const Index bytes_, count_;

 private:
  static constexpr std::uint32_t kCodeMask = (1 << kCodeBits<E>)-1;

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
        *words = spread(word);
      }
    }
  }

  // From codes in order to the order of `code_shift`.
  static std::uint32_t spread(std::uint32_t word) {
    std::uint32_t result = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kWordCodes<E>; ++i) {
      result |= (word >> i * kCodeBits<E> & kCodeMask) << code_shift<E, Depth>(i);
    }
    return result;
  }
};

// The kernels of a subclass of QuantizedPanels.
template <class Linear>
constexpr LinearKernels kQuantizedKernels{
    [](const Packed& packed) { return Linear(packed).packed_bytes(); },
    [](const Packed& packed, const Unpacked& source, int threads) { Linear(packed).pack(source, threads); },
    [](const Packed& packed, Index row, float* out) { Linear(packed).unpack_row(row, out); },
    Linear::prepare,
    Linear::prepared_size,
    [](const Packed& packed, Index rows) { return Linear(packed).divide(rows).tasks; },
    [](const Packed& packed, const GemmArgs& args, Index task) { Linear(packed).run_task(args, task); },
};

}  // namespace
}  // namespace baton
