// A packed weight, with the kernels that read it. Copies share its memory.
#pragma once

#include "memory.h"

namespace baton {

struct Weight {
  LinearKernels kernels;
  Packed packed;
  std::shared_ptr<char> memory;

  // [rows, inputs] to [rows, outputs]. It uses this thread's Scratch::kJob.
  void multiply(const float* x, const float* addend, Index rows, float* out, int threads) const;
};

}  // namespace baton
