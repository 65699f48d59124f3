// All the kernels, built on the primitives of the file that includes this. Everything has internal linkage.
#pragma once

#include "decode.h"
#include "linear.h"
#include "prefill.h"
#include "rowwise.h"

namespace baton {
namespace {

template <class T>
void attend(const Layer& layer, const AttentionWork& work, float* out, int threads) {
  attend_blocks<T>(layer, work, out, threads);
  attend_spans<T>(layer, work, out, threads);
}

template <class T>
constexpr Kernels kKernels{packed_bytes<T>, pack<T>, unpack_row<T>, linear<T>, add_norm, store<T>, attend<T>};

constexpr Level kLevel{kKernels<float>, kKernels<Bfloat16>, kKernels<Float16>, kKernels<Float8>};

}  // namespace
}  // namespace baton
