#include "weight.h"

#include "threads.h"

namespace baton {

void Weight::multiply(const float* x, const float* addend, Index rows, float* out, int threads) const {
  if (rows == 0) return;
  GemmArgs args{x, rows, addend, out};
  if (kernels.prepare) {
    const Index size = kernels.prepared_size(packed), inputs = packed.inputs;
    float* prepared = scratch(Scratch::kJob, rows * size);
    for_each_row(rows, inputs, threads,
                 [&](Index row) { kernels.prepare(packed, x + row * inputs, prepared + row * size); });
    args.x = prepared;
  }
  parallel_for(kernels.task_count(packed, rows), threads, [&](Index task) { kernels.run_task(packed, args, task); });
}

}  // namespace baton
