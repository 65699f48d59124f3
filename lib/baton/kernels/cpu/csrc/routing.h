// Chooses a token's experts, as `Routing` in interface.py describes.
#pragma once

#include "jobs.h"

namespace baton {

struct Routing {
  Index experts, top_k;
  bool sigmoid;  // and not softmax
  bool normalize;
  float scale;
  Index groups, top_groups;
  const float* correction_bias;  // or null

  // Whether there are enough experts and groups to choose from.
  bool fits() const;

  // Writes `top_k` weights and numbers, best first. Whatever the logits, the numbers are in range and differ.
  void choose(const float* logits, float* weights, std::int32_t* chosen) const;
};

}  // namespace baton
