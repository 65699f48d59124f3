#pragma once

#include <memory>
#include <vector>

#include "weight_block.h"

namespace baton {

// Zeroed memory for a packed weight. The same calls on a thread give the same places in the same sequence of blocks.
std::shared_ptr<char> allocate_weight(Index bytes);

// Starts or stops listing the blocks that this thread allocates. Either way, its next weight gets a new block.
void collect_blocks(bool on);

// Takes from that list the blocks to which no weight will be added. Call it only when all their weights are packed.
std::vector<std::shared_ptr<WeightBlock>> take_finished_blocks();

// Stops glibc from returning a layer's freed activations to the system, only to fault them in again for the next layer.
// This is for the whole process, which may then keep 64 MiB that it has freed.
void keep_freed_memory();

// kJob holds what all of a job's tasks share, and kTask what one task needs while it runs.
enum class Scratch { kJob, kTask };

// This thread's buffer of that kind, valid until it asks again. It keeps the largest size that was asked for.
float* scratch(Scratch kind, Index floats);

}  // namespace baton
