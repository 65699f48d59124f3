#include "experts.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "threads.h"

namespace baton {
namespace {

constexpr Index kLineFloats = 16;

// A row is one choice of an expert of this rank. Rows are sorted by expert, and then by token.
struct Rows {
  std::vector<Index> starts;     // of each expert's rows, and their end
  std::vector<Index> tokens;     // of each row
  std::vector<Index> of_choice;  // -1 for an expert of another rank

  Rows(Choices choices, Index token_count, Index first, Index experts)
      : starts(experts + 1), of_choice(token_count * choices.top_k, -1) {
    const auto for_each_own = [&](auto body) {
      for (Index choice = 0; choice < Index(of_choice.size()); ++choice) {
        if (const Index own = choices.experts[choice] - first; 0 <= own && own < experts) body(choice, own);
      }
    };
    for_each_own([&](Index choice, Index own) { of_choice[choice] = starts[own + 1]++; });
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    tokens.resize(starts.back());
    for_each_own([&](Index choice, Index own) { tokens[of_choice[choice] += starts[own]] = choice / choices.top_k; });
  }
};

// The product of each expert's matrix with its rows of `x`, which are prepared.
void multiply(const std::vector<Weight>& weights, const Rows& rows, const float* x, float* out, int threads) {
  struct Run {
    const Packed* packed;
    GemmArgs args;
    Index first_task;
  };
  const LinearKernels& kernels = weights[0].kernels;
  const Index x_size = kernels.prepared_size(weights[0].packed), outputs = weights[0].packed.outputs;
  std::vector<Run> runs;
  runs.reserve(std::min(weights.size(), rows.tokens.size()));
  Index tasks = 0;
  for (std::size_t expert = 0; expert < weights.size(); ++expert) {
    const Index first = rows.starts[expert], count = rows.starts[expert + 1] - first;
    if (count == 0) continue;
    runs.push_back({&weights[expert].packed, {x + first * x_size, count, nullptr, out + first * outputs}, tasks});
    tasks += kernels.task_count(weights[expert].packed, count);
  }
  parallel_for(tasks, threads, [&](Index task) {
    const Run& run =
        std::partition_point(runs.begin(), runs.end(), [&](auto& it) { return it.first_task <= task; })[-1];
    kernels.run_task(*run.packed, run.args, task - run.first_task);
  });
}

// `rows` rows as the weight's product reads them: `x` itself, or `buffer`.
const float* prepare(const Weight& weight, const float* x, Index rows, float* buffer, int threads) {
  if (!weight.kernels.prepare) return x;
  const Index inputs = weight.packed.inputs, size = weight.kernels.prepared_size(weight.packed);
  for_each_row(rows, 8 * inputs, threads,
               [&](Index row) { weight.kernels.prepare(weight.packed, x + row * inputs, buffer + row * size); });
  return buffer;
}

bool are_alike(const std::vector<Weight>& weights) {
  return std::all_of(weights.begin(), weights.end(), [&first = weights[0]](const Weight& each) {
    return each.kernels.run_task == first.kernels.run_task && each.packed.inputs == first.packed.inputs &&
           each.packed.outputs == first.packed.outputs && each.packed.has_zeros == first.packed.has_zeros &&
           each.packed.scale_type == first.packed.scale_type;
  });
}

}  // namespace

Experts::Experts(Index first, const std::vector<Weight>& ups, const std::vector<Weight>& downs)
    : first_(first), ups_(ups), downs_(downs) {
  if (ups.empty() || ups.size() != downs.size() || !are_alike(ups) || !are_alike(downs) ||
      ups[0].packed.outputs != downs[0].packed.inputs || ups[0].packed.inputs != downs[0].packed.outputs) {
    throw std::invalid_argument("experts must be alike, and each one's down must fit its up");
  }
}

void Experts::apply(const float* x, Choices choices, Index tokens, float* out, int threads) const {
  const Rows rows(choices, tokens, first_, ups_.size());
  const Weight &up = ups_[0], &down = downs_[0];
  const Index count = rows.tokens.size(), size = up.packed.inputs, inner = up.packed.outputs;
  const Index up_size = up.kernels.prepared_size(up.packed), down_size = down.kernels.prepared_size(down.packed);

  // `wide` has the rows of inputs, and later their results.
  const auto lines = [](Index floats) { return (floats + kLineFloats - 1) / kLineFloats * kLineFloats; };
  const Index wide_floats = lines(count * std::max(up_size, size)), inner_floats = lines(count * inner);
  const Index prepared_floats =
      std::max(up.kernels.prepare ? tokens * up_size : 0, down.kernels.prepare ? count * down_size : 0);
  float* wide = scratch(Scratch::kJob, wide_floats + inner_floats + prepared_floats);
  float *activated = wide + wide_floats, *prepared = activated + inner_floats;

  const float* by_token = prepare(up, x, tokens, prepared, threads);
  for_each_row(count, up_size, threads,
               [&](Index row) { std::copy_n(by_token + rows.tokens[row] * up_size, up_size, wide + row * up_size); });
  multiply(ups_, rows, wide, activated, threads);
  multiply(downs_, rows, prepare(down, activated, count, prepared, threads), wide, threads);

  for_each_row(tokens, choices.top_k * size, threads, [&](Index token) {
    float* __restrict sum = out + token * size;
    std::fill_n(sum, size, 0);
    for (Index choice = token * choices.top_k; choice < (token + 1) * choices.top_k; ++choice) {
      if (rows.of_choice[choice] < 0) continue;
      const float *result = wide + rows.of_choice[choice] * size, weight = choices.weights[choice];
      for (Index i = 0; i < size; ++i) sum[i] += weight * result[i];
    }
  });
}

}  // namespace baton
