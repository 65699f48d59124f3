// Mamba-2 and the gated delta net, as recurrent.py defines them. A job convolves all tokens, a second takes each head's
// state through its sequence one token at a time, and a third takes the norms.
#pragma once

#include "rowwise.h"

namespace baton {
namespace {

class RecurrentStep : RecurrentLayer, StatePlan {
  static constexpr int kVectors = 4;  // of a state's columns, which stay in L1 while the tokens pass
  static constexpr Index kColumns = kVectors * kLanes;

 public:
  RecurrentStep(const RecurrentLayer& layer, const StatePlan& plan, float* out)
      : RecurrentLayer(layer),
        StatePlan(plan),
        group_values_(heads * value_size),
        channels_(2 * key_size + group_values_),
        state_size_(key_size * group_values_ + (conv_size - 1) * channels_),
        row_size_(channels_ + 2 * heads),
        rows_(scratch(Scratch::kJob, tokens * groups * row_size_)),
        out_(out) {}

  void run(int threads) const {
    for_each_row(tokens * groups, 4 * channels_, threads, [&](Index i) { convolve(i / groups, i % groups); });
    parallel_for(sequences * groups * heads, threads, [&](Index i) {
      const Index sequence = i / heads / groups, group = i / heads % groups, head = i % heads;
      if (head == 0) store_history(sequence, group);
      Index first = 0;
      for (; first + kColumns <= value_size; first += kColumns) scan<true>(sequence, group, head, first);
      if (first < value_size) scan<false>(sequence, group, head, first);
    });
    for_each_row(tokens * groups, 4 * group_values_, threads, [&](Index i) { gate_and_norm(i / groups, i % groups); });
  }

 private:
  static const float* at(const Strided& view, Index token, Index group) {
    return view.start + token * view.token_stride + group * view.group_stride;
  }

  float* state(Index slot, Index group) const { return states + (slot * groups + group) * state_size_; }
  float* conv_state(Index slot, Index group) const { return state(slot, group) + key_size * group_values_; }

  // The convolved channels, then each head's decay, and then what each head's u is multiplied by.
  float* row(Index token, Index group) const { return rows_ + (token * groups + group) * row_size_; }

  // Calls body(view, first channel, size) for the query, the key and the values.
  template <class Body>
  void for_each_input(const Body& body) const {
    const Strided* views[] = {&queries, &keys, &values};
#pragma GCC unroll 1
    for (int i = 0; i < 3; ++i) body(*views[i], i * key_size, i < 2 ? key_size : group_values_);
  }

  void convolve(Index token, Index group) const {
    const Index sequence = sequence_of[token], start = query_starts[sequence], source = sources[sequence];
    float* to = row(token, group);
    std::memcpy(to, conv_bias + group * channels_, channels_ * sizeof(float));
    for (Index tap = 0; tap < conv_size; ++tap) {
      const Index earlier = token + tap + 1 - conv_size;
      if (earlier < start && source < 0) continue;
      const float* weights = conv_weight + (group * conv_size + tap) * channels_;
      for_each_input([&](const Strided& view, Index first, Index size) {
        const float* from = earlier < start ? conv_state(source, group) + (tap + token - start) * channels_ + first
                                            : at(view, earlier, group);
        for (Index i = 0; i < size; ++i) to[first + i] += weights[first + i] * from[i];
      });
    }
    for (Index i = 0; i < channels_; i += kLanes) {
      const Vec x = load(to + i, channels_ - i);
      save(to + i, times_sigmoid(x, x), channels_ - i);
    }
    for (float* part = to; beta.start && part < to + 2 * key_size; part += key_size) {
      const float scale = 1 / __builtin_sqrtf((sum_of_squares(part, key_size) + 1e-6f) * (part == to ? key_size : 1));
      for (Index i = 0; i < key_size; ++i) part[i] *= scale;
    }
    for (Index head = 0; head < heads; ++head) {
      const float raw = at(dt, token, group)[head] + dt_bias[group * heads + head];
      const float softplus = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
      const float step = softplus < dt_min ? dt_min : softplus > dt_max ? dt_max : softplus;
      to[channels_ + head] = __builtin_expf(-rate[group * heads + head] * step);
      to[channels_ + heads + head] = beta.start ? 1 / (1 + __builtin_expf(-at(beta, token, group)[head])) : step;
    }
  }

  void store_history(Index sequence, Index group) const {
    const Index start = query_starts[sequence], length = conv_size - 1, bytes = length * channels_ * sizeof(float);
    float* before = scratch(Scratch::kTask, length * channels_ + 1);  // since a target may be the source
    sources[sequence] < 0 ? std::memset(before, 0, bytes)
                          : std::memcpy(before, conv_state(sources[sequence], group), bytes);
    for (Index token = start; token < query_starts[sequence + 1]; ++token) {
      for (Index place = 0; place < length && targets[token] >= 0; ++place) {
        const Index earlier = token + place + 1 - length;
        float* to = conv_state(targets[token], group) + place * channels_;
        for_each_input([&](const Strided& view, Index first, Index size) {
          const float* from =
              earlier < start ? before + (earlier - start + length) * channels_ + first : at(view, earlier, group);
          std::memcpy(to + first, from, size * sizeof(float));
        });
      }
    }
  }

  // Takes columns [first, first + kColumns) of a head's S through a sequence. They lie in the last slot that they were
  // written to, or else in `working`.
  template <bool Full>
  void scan(Index sequence, Index group, Index head, Index first) const {
    struct Columns {
      float* start;
      Index stride;
    };
    const Index width = Full ? kColumns : value_size - first, size = key_size;
    const auto in_slot = [&](Index slot) {
      return Columns{state(slot, group) + head * size * value_size + first, value_size};
    };
    const auto vectors = [&](auto body) BATON_INLINE {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) body(v, v * kLanes, width - v * kLanes);
    };
    const Columns working{scratch(Scratch::kTask, size * kColumns), kColumns};
    Columns from = sources[sequence] < 0 ? working : in_slot(sources[sequence]);
    if (sources[sequence] < 0) std::memset(working.start, 0, size * kColumns * sizeof(float));
    // Memory is fast only when it is read in order. So the first columns' scan asks for all of S.
    if (sources[sequence] >= 0 && first == 0) prefetch(from.start, size * value_size);

    for (Index token = query_starts[sequence]; token < query_starts[sequence + 1]; ++token) {
      const float *q = row(token, group), *k = q + size, *value = k + size + head * value_size + first;
      const float decay = q[channels_ + head], beta_or_dt = q[channels_ + heads + head];
      const Columns to = targets[token] < 0 ? working : in_slot(targets[token]);
      Vec u[kVectors] = {}, y[kVectors];
      for (Index i = 0; beta.start && i < size; ++i) {
        vectors([&](int v, Index at, Index count) { u[v] += k[i] * load(from.start + i * from.stride + at, count); });
      }
      vectors([&](int v, Index at, Index count) {
        u[v] = beta_or_dt * (load(value + at, count) - decay * u[v]);
        y[v] = skip[group * heads + head] * load(value + at, count);
      });
      for (Index i = 0; i < size; ++i) {
        const Vec key = splat(k[i]), query = splat(q[i]);
        vectors([&](int v, Index at, Index count) {
          const Vec next = multiply_add(key, u[v], decay * load(from.start + i * from.stride + at, count));
          save(to.start + i * to.stride + at, next, count);
          y[v] = multiply_add(query, next, y[v]);
        });
      }
      float* result = out_ + (token * groups + group) * group_values_ + head * value_size + first;
      vectors([&](int v, Index at, Index count) { save(result + at, y[v], count); });
      from = to;
    }
  }

  void gate_and_norm(Index token, Index group) const {
    float* y = out_ + (token * groups + group) * group_values_;
    const float *gates = at(gate, token, group), *weights = norm_weight + group * group_values_;
    for (Index i = 0; beta.start && i < group_values_; i += value_size) {
      normalize(y + i, {weights + i, eps}, value_size, y + i);
    }
    for (Index i = 0; i < group_values_; i += kLanes) {
      const Vec z = load(gates + i, group_values_ - i);
      save(y + i, times_sigmoid(z, z) * load(y + i, group_values_ - i), group_values_ - i);
    }
    if (!beta.start) normalize(y, {weights, eps}, group_values_, y);
  }

  const Index group_values_, channels_, state_size_, row_size_;
  float *const rows_, *const out_;
};

void recur(const RecurrentLayer& layer, const StatePlan& plan, float* out, int threads) {
  RecurrentStep(layer, plan, out).run(threads);
}

}  // namespace
}  // namespace baton
