#include "routing.h"

#include <algorithm>
#include <cmath>

#include "memory.h"

namespace baton {
namespace {

// The indices of the largest of the values that were offered, largest first. Of equal ones, the earlier wins.
struct Largest {
  const float* values;
  std::int32_t* indices;
  Index wanted, count = 0;

  void offer(Index first, Index end) {
    for (Index index = first; index < end; ++index) {
      if (count == wanted && !(values[index] > values[indices[count - 1]])) continue;
      Index place = count < wanted ? count++ : count - 1;
      for (; place > 0 && values[index] > values[indices[place - 1]]; --place) indices[place] = indices[place - 1];
      indices[place] = index;
    }
  }
};

void softmax(const float* logits, Index size, float* out) {
  const float largest = *std::max_element(logits, logits + size);
  float total = 0;
  for (Index i = 0; i < size; ++i) total += out[i] = std::exp(logits[i] - largest);
  for (Index i = 0; i < size; ++i) out[i] /= total;
}

}  // namespace

bool Routing::fits() const {
  if (top_k < 1 || top_groups < 1 || top_groups > groups || experts % groups) return false;
  return top_k <= experts / groups * top_groups && (top_groups == groups || experts >= 2 * groups);
}

void Routing::choose(const float* logits, float* weights, std::int32_t* chosen) const {
  float* scores = scratch(Scratch::kTask, 2 * (experts + groups));
  float *ranked = scores + experts, *group_scores = ranked + experts;
  if (sigmoid) {
    for (Index i = 0; i < experts; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
  } else {
    softmax(logits, experts, scores);
  }
  for (Index i = 0; i < experts; ++i) ranked[i] = scores[i] + (correction_bias ? correction_bias[i] : 0);

  Largest best{ranked, chosen, top_k};
  if (top_groups == groups) {
    best.offer(0, experts);
  } else {
    const Index size = experts / groups;
    for (Index group = 0; group < groups; ++group) {
      std::int32_t two[2] = {};
      Largest{ranked, two, 2}.offer(group * size, (group + 1) * size);
      group_scores[group] = ranked[two[0]] + ranked[two[1]];
    }
    auto* kept = reinterpret_cast<std::int32_t*>(group_scores + groups);
    Largest{group_scores, kept, top_groups}.offer(0, groups);
    for (Index i = 0; i < top_groups; ++i) best.offer(kept[i] * size, (kept[i] + 1) * size);
  }

  float total = 0;
  for (Index k = 0; k < top_k; ++k) total += weights[k] = scores[chosen[k]];
  for (Index k = 0; k < top_k; ++k) weights[k] = (normalize ? weights[k] / (total + 1e-20f) : weights[k]) * scale;
}

}  // namespace baton
