// Memory in which packed weights lie side by side, so that small ones get huge pages too.
#pragma once

#include "jobs.h"

namespace baton {

constexpr Index kAlignment = 128;

class WeightBlock {
 public:
  explicit WeightBlock(Index capacity);  // What no weight touches takes no memory.
  WeightBlock(const WeightBlock&) = delete;
  ~WeightBlock();

  // Zeroed memory, or null if the block has too little left.
  char* allocate(Index bytes);

  // The rest lets processes share a finished block. shared_weights.py uses it, and only on Linux.

  // Equal for equal blocks. It reads only a sample, so blocks that differ may have one digest too.
  std::uint64_t digest() const;

  // Fills an empty memfd with the block, in huge pages if the system has any.
  void copy_to(int file) const;

  // If the file has exactly the block's bytes, it takes their place, read-only, and their private memory is freed.
  // Returns a descriptor of the file that stays open as long as the block, or -1 if they differ.
  int replace_with(int file);

 private:
  Index shared_bytes() const;

  // Address space that starts at a huge page.
  struct Region {
    explicit Region(Index bytes);
    Region(const Region&) = delete;
    ~Region();
    char* map(int file, Index bytes) const;

    void* mapping;
    Index mapped;
    char* start;
  };

  Region region_;
  Index capacity_, used_ = 0;
  int file_ = -1;
};

}  // namespace baton
