#pragma once

#include <memory>

#include "jobs.h"

namespace baton {

// Zeroed memory for a packed weight. Weights lie side by side in shared blocks, so that small ones get huge pages too.
std::shared_ptr<char> allocate_weight(Index bytes);

// Stops glibc from returning a layer's freed activations to the system, only to fault them in again for the next layer.
// This is for the whole process, which may then keep 64 MiB that it has freed.
void keep_freed_memory();

// kJob holds what all of a job's tasks share, and kTask what one task needs while it runs.
enum class Scratch { kJob, kTask };

// This thread's buffer of that kind, valid until it asks again. It keeps the largest size that was asked for.
float* scratch(Scratch kind, Index floats);

}  // namespace baton
