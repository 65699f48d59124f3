#pragma once

#include <vector>

#include "jobs.h"

namespace baton {

// Throws what Python sees as a ValueError.
void require(bool holds, const char* message);

// A checked copy of a step's index arrays, which are those of `AttentionMetadata`.
class Batch {
 public:
  using Indices = std::vector<std::int32_t>;

  struct Division {
    Index window;
    std::vector<QueryBlock> blocks;
    std::vector<KeySpan> spans;
    std::vector<Index> part_starts;
  };

  Batch(Shape shape, Indices positions, Indices slots, Indices query_starts, Indices page_starts, Indices pages,
        const Indices& kv_lengths, Indices sequence_positions);

  Layer layer(float* qkv, void* pool, Index pool_pages, Scales scales) const;
  void require_rotary(Index rows) const;
  // Cuts attention into a few tasks per thread, or more. In a short segment, the places where a token's keys are cut
  // depend on nothing but its position, so its result is the same to the bit in any batch.
  Division divide(Index window, int threads) const;

 private:
  Shape shape_;
  Indices positions_, slots_, query_starts_, page_starts_, pages_, sequence_positions_;
  Index pages_needed_ = 0, longest_ = 0;
};

}  // namespace baton
