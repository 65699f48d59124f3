// What LoRA adds to a linear layer: for each row, two small products with the weights in that row's slot.
#pragma once

#include <cstdint>
#include <vector>

#include "weight.h"

namespace baton {

class LoRA {
 public:
  // The layer's outputs are those of several parts, side by side.
  LoRA(Index inputs, const std::vector<Index>& part_outputs, Index slots);

  void clear(Index slot);
  void load(Index slot, Index part, const Weight& down, const Weight& up);

  // A row whose slot is negative, and a part that its slot lacks, get zeros.
  void apply(const float* x, const std::int32_t* row_slots, Index rows, float* out, int threads) const;

 private:
  struct Pair {
    Weight down, up;
  };
  struct Task {
    const Pair* pair;
    const Index* rows;
    Index count, part;
  };

  void run(const Task& task, const float* x, float* out) const;

  Index inputs_;
  std::vector<Index> starts_;             // of each part among the outputs, and their end
  std::vector<std::vector<Pair>> slots_;  // by part. One that is missing has no memory.
};

}  // namespace baton
