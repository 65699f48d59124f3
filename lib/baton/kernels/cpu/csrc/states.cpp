#include "states.h"

#include <algorithm>

#include "batch.h"

namespace baton {

void States::replace(Indices query_starts, Indices sources, Indices targets) {
  require(query_starts.size() == sources.size() + 1 && query_starts.front() == 0 &&
              query_starts.back() == Index(targets.size()) && std::is_sorted(query_starts.begin(), query_starts.end()),
          "query_starts must divide the tokens among the sequences");
  Index needed = 0;
  for (const Indices* slots : {&sources, &targets}) {
    for (const Index slot : *slots) {
      require(slot >= -1, "sources and targets must be slots or NO_SLOT");
      needed = std::max(needed, slot + 1);
    }
  }
  sequence_of_.clear();
  for (std::size_t s = 0; s < sources.size(); ++s) sequence_of_.resize(query_starts[s + 1], s);
  query_starts_ = std::move(query_starts);
  sources_ = std::move(sources);
  targets_ = std::move(targets);
  slots_needed_ = needed;
}

StatePlan States::plan(Index tokens, Index slots) const {
  require(tokens == Index(targets_.size()), "targets must have been planned for each token");
  require(slots_needed_ <= slots, "sources and targets must lie within the states");
  return {Index(sources_.size()), tokens, query_starts_.data(), sources_.data(), targets_.data(), sequence_of_.data()};
}

}  // namespace baton
