#pragma once

#include "jobs.h"

namespace baton {

using Task = void (*)(const void* context, Index index);

// Runs task(context, i) for each i in [0, count), on the caller and up to threads - 1 helpers. A thread mostly gets
// consecutive indices, so that it streams through memory.
void run_tasks(Index count, int threads, Task task, const void* context);

}  // namespace baton
