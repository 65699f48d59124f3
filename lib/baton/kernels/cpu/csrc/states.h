#pragma once

#include <vector>

#include "jobs.h"

namespace baton {

// A checked copy of a step's `StateMetadata`.
class States {
 public:
  using Indices = std::vector<std::int32_t>;

  void replace(Indices query_starts, Indices sources, Indices targets);

  // For a layer that was given this many tokens, and has this many slots.
  StatePlan plan(Index tokens, Index slots) const;

 private:
  Indices query_starts_, sources_, targets_, sequence_of_;
  Index slots_needed_ = 0;
};

}  // namespace baton
