#include "lora.h"

#include <algorithm>
#include <stdexcept>

#include "threads.h"

namespace baton {
namespace {

constexpr Index kTaskRows = 24;  // a multiple of every level's tile

}  // namespace

LoRA::LoRA(Index inputs, const std::vector<Index>& part_outputs, Index slots)
    : inputs_(inputs), starts_{0}, slots_(slots, std::vector<Pair>(part_outputs.size())) {
  for (const Index outputs : part_outputs) starts_.push_back(starts_.back() + outputs);
}

void LoRA::clear(Index slot) {
  for (Pair& pair : slots_.at(slot)) pair = {};
}

void LoRA::load(Index slot, Index part, const Weight& down, const Weight& up) {
  Pair& pair = slots_.at(slot).at(part);
  if (down.packed.inputs != inputs_ || down.packed.outputs != up.packed.inputs ||
      up.packed.outputs != starts_[part + 1] - starts_[part] || down.packed.gated || up.packed.gated) {
    throw std::invalid_argument("The two weights do not fit this part of the layer");
  }
  pair = {down, up};
}

void LoRA::apply(const float* x, const std::int32_t* row_slots, Index rows, float* out, int threads) const {
  std::vector<std::vector<Index>> rows_of(slots_.size() + 1);  // the first has those with no slot
  for (Index row = 0; row < rows; ++row) rows_of.at(std::max(row_slots[row], -1) + 1).push_back(row);
  std::vector<Task> tasks;
  for (std::size_t group = 0; group < rows_of.size(); ++group) {
    for (Index first = 0, count = rows_of[group].size(); first < count; first += kTaskRows) {
      for (Index part = 0; part + 1 < Index(starts_.size()); ++part) {
        const Pair* pair = group && slots_[group - 1][part].down.memory ? &slots_[group - 1][part] : nullptr;
        tasks.push_back({pair, rows_of[group].data() + first, std::min(kTaskRows, count - first), part});
      }
    }
  }
  parallel_for(tasks.size(), threads, [&](Index i) { run(tasks[i], x, out); });
}

void LoRA::run(const Task& task, const float* x, float* out) const {
  const Index outputs = starts_[task.part + 1] - starts_[task.part], count = task.count;
  const auto place = [&](Index i) { return out + task.rows[i] * starts_.back() + starts_[task.part]; };
  if (!task.pair) {
    for (Index i = 0; i < count; ++i) std::fill_n(place(i), outputs, 0);
    return;
  }
  const auto& [down, up] = *task.pair;
  float* gathered = scratch(Scratch::kTask, count * (inputs_ + down.packed.outputs + outputs));
  float *narrow = gathered + count * inputs_, *wide = narrow + count * down.packed.outputs;
  const bool adjacent = task.rows[count - 1] - task.rows[0] == count - 1, direct = adjacent && starts_.size() == 2;
  for (Index i = 0; i < count && !adjacent; ++i) std::copy_n(x + task.rows[i] * inputs_, inputs_, gathered + i * inputs_);
  down.multiply(adjacent ? x + task.rows[0] * inputs_ : gathered, nullptr, count, narrow, 1);
  up.multiply(narrow, nullptr, count, direct ? place(0) : wide, 1);
  for (Index i = 0; i < count && !direct; ++i) std::copy_n(wide + i * outputs, outputs, place(i));
}

}  // namespace baton
