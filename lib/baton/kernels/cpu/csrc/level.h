// All the kernels, built on the primitives of the file that includes this. Everything has internal linkage.
#pragma once

#include <type_traits>

#include "decode.h"
#include "integer_linear.h"
#include "linear.h"
#include "prefill.h"
#include "quantized.h"
#include "recurrent.h"
#include "rowwise.h"

#ifdef BATON_COMPRESSION
#include "compressed_linear.h"
#endif

namespace baton {
namespace {

template <class T>
void attend(const Layer& layer, const AttentionWork& work, float* out, int threads) {
  attend_blocks<T>(layer, work, out, threads);
  attend_spans<T>(layer, work, out, threads);
}

template <class T>
constexpr Kernels kKernels{kLinear<T>, add_norm, mul_sigmoid, recur, store<T>, attend<T>};

template <Element E, int Size>
constexpr LinearKernels linear_for(bool dynamic) {
  if constexpr (IntegerDot<E>::kDepth > 0) {
    if (dynamic) return kQuantizedKernels<IntegerLinear<E, min(Size, IntegerDot<E>::kMaxBlock)>>;
  }
  return kQuantizedKernels<ExactLinear<E, min(Size, E == Element::kFp4 ? 32 : 64)>>;
}

template <Element E>
constexpr QuantizedKernels kQuantized{
    {linear_for<E, 16>(false), linear_for<E, 32>(false), linear_for<E, 64>(false)},
    {linear_for<E, 16>(true), linear_for<E, 32>(true), linear_for<E, 64>(true)},
};

constexpr Level kLevel{
    kKernels<float>,
    kKernels<Bfloat16>,
    kKernels<Float16>,
    kKernels<Float8>,
#ifdef BATON_COMPRESSION
    kCompressed,
#else
    kLinear<Bfloat16>,
#endif
    kLinear<std::conditional_t<kLanes == 8, ShiftedFloat8, Float8>>,
    kQuantized<Element::kInt8>,
    kQuantized<Element::kInt4>,
    kQuantized<Element::kFp4>,
};

}  // namespace
}  // namespace baton
