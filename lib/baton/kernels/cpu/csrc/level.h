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

// With NoDot, the activations are not quantized.
template <Element E, int Size, class Dot>
constexpr LinearKernels quantized_kernels() {
  if constexpr (Dot::kDepth > 0) {
    return kQuantizedKernels<IntegerLinear<E, min(Size, Dot::kMaxBlock), Dot>>;
  } else {
    return kQuantizedKernels<ExactLinear<E, min(Size, E == Element::kFp4 ? 32 : 64)>>;
  }
}

template <Element E, class Dot>
constexpr ByGroupSize kByGroupSize{
    {quantized_kernels<E, 16, Dot>(), quantized_kernels<E, 32, Dot>(), quantized_kernels<E, 64, Dot>()}};

template <Element E>
constexpr QuantizedKernels kQuantized{kByGroupSize<E, NoDot>, kByGroupSize<E, IntegerDot<E>>};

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
    kByGroupSize<Element::kInt8, WideDot>,
};

}  // namespace
}  // namespace baton
