// A packed weight, with the kernels that read it. Copies share its memory.
#pragma once

#include "memory.h"

namespace baton {

struct Weight {
  Kernels kernels;
  Packed packed;
  std::shared_ptr<char> memory;
};

}  // namespace baton
