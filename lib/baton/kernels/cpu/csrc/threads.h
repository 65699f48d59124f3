#pragma once

#include "jobs.h"

namespace baton {

using Task = void (*)(const void* context, Index index);

// Runs task(context, i) for each i in [0, count), on the caller and up to threads - 1 helpers. A thread mostly gets
// consecutive indices, so that it streams through memory. Where workers share cores, fewer helpers may run (cores.h).
void run_tasks(Index count, int threads, Task task, const void* context);

// These have internal linkage, since each instruction set compiles its own.
namespace {

template <class Body>
void parallel_for(Index count, int threads, const Body& body) {
  run_tasks(
      count, threads, [](const void* context, Index i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// For light work on rows of `size` values: a task gets enough of them to be worth another thread.
template <class Body>
void for_each_row(Index rows, Index size, int threads, const Body& body) {
  const Index step = 16383 / (size ? size : 1) + 1;
  parallel_for((rows + step - 1) / step, threads, [&](Index task) {
    for (Index row = task * step; row < rows && row < (task + 1) * step; ++row) body(row);
  });
}

}  // namespace
}  // namespace baton
