// One rank's experts of a layer. A step's rows are sorted by expert, and all the experts' products are one job for
// each of the two matrices, so threads share the work evenly however the tokens chose.
#pragma once

#include <vector>

#include "weight.h"

namespace baton {

// Each token's `top_k` experts, numbered over all ranks, and their weights.
struct Choices {
  const float* weights;
  const std::int32_t* experts;
  Index top_k;
};

class Experts {
 public:
  // `first` is the number of the first of them. All `ups` have one shape and format, and so have all `downs`.
  Experts(Index first, const std::vector<Weight>& ups, const std::vector<Weight>& downs);

  // Each token's weighted sum, which is added up in the order of its choices.
  void apply(const float* x, Choices choices, Index tokens, float* out, int threads) const;

 private:
  Index first_;
  std::vector<Weight> ups_, downs_;
};

}  // namespace baton
