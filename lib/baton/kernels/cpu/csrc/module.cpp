// The binding. Tensors come as addresses, which backend.py has checked: DLPack would cost more than many a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <functional>
#include <stdexcept>

#include "batch.h"
#include "experts.h"
#include "lora.h"
#include "machine.h"
#include "routing.h"
#include "states.h"
#include "threads.h"

namespace nb = nanobind;

namespace baton {
namespace {

using Address = std::uintptr_t;

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

struct NamedLevel {
  std::string name;
  const Level* level;
};

std::vector<NamedLevel> runnable_levels() {
  std::vector<NamedLevel> levels;
#ifdef BATON_X86
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16") &&
      __builtin_cpu_supports("avx512vnni"))
    levels.push_back({"avx512", &kAvx512});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) levels.push_back({"avx2", &kAvx2});
#endif
  levels.push_back({"portable", &kPortable});
  return levels;
}

std::vector<std::string> level_names() {
  std::vector<std::string> names;
  for (const NamedLevel& named : runnable_levels()) names.push_back(named.name);
  return names;
}

const Level& find_level(const std::string& name) {
  keep_freed_memory();
  for (const NamedLevel& named : runnable_levels()) {
    if (named.name == name) return *named.level;
  }
  throw std::invalid_argument("There are no " + name + " kernels");
}

Kernels find_kernels(const std::string& name, const std::string& dtype) {
  const Level& level = find_level(name);
  if (dtype == "float32") return level.float32;
  if (dtype == "bfloat16") return level.bfloat16;
  if (dtype == "float16") return level.float16;
  if (dtype == "float8") return level.float8;
  throw std::invalid_argument("There are no kernels for " + dtype);
}

// A group that is all the inputs may have any size, since it is padded.
LinearKernels find_linear(const std::string& name, const std::string& element, Index group_size, Index inputs) {
  const Level& level = find_level(name);
  const int fit = group_size == inputs || group_size % 64 == 0 ? 2 : group_size % 32 == 0;
  if (element == "compressed_bfloat16") return inputs % 4 ? level.bfloat16.linear : level.compressed_bfloat16;
  for (const auto& [own, kernels] : {std::pair{"int8", &level.int8}, {"int4", &level.int4}, {"fp4", &level.fp4}}) {
    if (element == own) return kernels->exact.fits[fit];
    if (element == own + std::string(" dynamic")) return kernels->dynamic.fits[fit];
  }
  if (element == "int8 wide") return level.wide_int8.fits[fit];
#ifdef BATON_X86
  if (element == "float8" && __builtin_cpu_is("amd")) return level.amd_float8;
#endif
  return find_kernels(name, element).linear;
}

class Attention;

// Kernel calls that were written down instead of made. Playing them costs no Python, and takes another step's indices.
class Graph {
 public:
  // Makes the call, unless this thread is recording.
  template <class Call>
  static void perform(const Attention* attention, const Call& call) {
    if (recording_) return recording_->calls_.push_back(call);
    call(attention);
  }

  void record(bool on) { recording_ = on ? this : nullptr; }

  void play(const Attention& attention) const {
    for (const auto& call : calls_) call(&attention);
  }

 private:
  static inline thread_local Graph* recording_ = nullptr;
  std::vector<std::function<void(const Attention*)>> calls_;
};

void pack(Weight* self, const std::string& level, const std::string& element, Index rows, Index inputs, Address weight,
          Address bias, Address scales, Address zeros, Address row_scales, Index group_size, int scale_type,
          int activation_kind, float alpha, float limit, bool batch_invariant, int threads) {
  const LinearKernels kernels = find_linear(level, element, group_size, inputs);
  const Activation activation{Activation::Kind(activation_kind), alpha, limit};
  const bool gated = activation.kind >= Activation::kSilu;
  Packed packed{nullptr,    rows / (1 + gated),    inputs,    activation, gated,          batch_invariant,
                group_size, ScaleType(scale_type), bias != 0, zeros != 0, row_scales != 0};
  const Unpacked source{at<void>(weight), at<float>(bias), at<void>(scales), at<std::uint8_t>(zeros),
                        at<float>(row_scales)};
  const Index bytes = kernels.measure ? kernels.measure(packed, source, threads) : kernels.packed_bytes(packed);
  std::shared_ptr<char> memory = allocate_weight(bytes);
  packed.panels = memory.get();
  kernels.pack(packed, source, threads);
  new (self) Weight{kernels, packed, memory};
}

void multiply(const Weight& weight, Address x, Address addend, Index rows, Address out, int threads) {
  Graph::perform(nullptr, [=](const Attention*) {
    weight.multiply(at<float>(x), at<float>(addend), rows, at<float>(out), threads);
  });
}

void unpack_rows(const Weight& weight, Address indices, Index count, Address out) {
  for (Index i = 0; i < count; ++i) {
    const Index row = at<Index>(indices)[i];
    if (row < 0 || row >= weight.packed.outputs * (1 + weight.packed.gated))
      throw std::out_of_range("The weight has no row " + std::to_string(row));
    weight.kernels.unpack_row(weight.packed, row, at<float>(out) + i * weight.packed.inputs);
  }
}

// A graph reads the slots, and what they hold, when it is played.
void apply_lora(std::shared_ptr<LoRA> lora, Address x, Address slots, Index rows, Address out, int threads) {
  Graph::perform(nullptr, [=](const Attention*) {
    lora->apply(at<float>(x), at<std::int32_t>(slots), rows, at<float>(out), threads);
  });
}

void apply_experts(std::shared_ptr<Experts> experts, Address x, Address weights, Address chosen, Index tokens,
                   Index top_k, Address out, int threads) {
  Graph::perform(nullptr, [=](const Attention*) {
    experts->apply(at<float>(x), {at<float>(weights), at<std::int32_t>(chosen), top_k}, tokens, at<float>(out),
                   threads);
  });
}

void route_tokens(Address logits, Address correction_bias, Index tokens, Index experts, Index top_k, bool sigmoid,
                  bool normalize, float scale, Index groups, Index top_groups, Address weights, Address chosen,
                  int threads) {
  const Routing routing{experts, top_k, sigmoid, normalize, scale, groups, top_groups, at<float>(correction_bias)};
  require(routing.fits(), "routing must fit the number of experts");
  Graph::perform(nullptr, [=](const Attention*) {
    for_each_row(tokens, 16 * experts, threads, [&](Index token) {
      routing.choose(at<float>(logits) + token * experts, at<float>(weights) + token * top_k,
                     at<std::int32_t>(chosen) + token * top_k);
    });
  });
}

void add_gated(Address x, Address update, Address gate, Index rows, Index size, int threads) {
  Graph::perform(nullptr, [=](const Attention*) {
    for_each_row(rows, size, threads, [&](Index row) {
      const float factor = gate ? 1 / (1 + std::exp(-at<float>(gate)[row])) : 1;
      for (Index i = row * size; i < (row + 1) * size; ++i) at<float>(x)[i] += factor * at<float>(update)[i];
    });
  });
}

class Attention {
 public:
  using Indices = const Batch::Indices&;

  Attention(const Kernels& kernels, Index heads, Index kv_heads, Index head_size, Index page_size, Index planes,
            Indices positions, Indices slots, Indices query_starts, Indices page_starts, Indices pages,
            Indices kv_lengths, Indices sequence_positions)
      : kernels_(kernels),
        batch_({heads, kv_heads, head_size, page_size, planes}, positions, slots, query_starts, page_starts, pages,
               kv_lengths, sequence_positions) {}

  void store(Address qkv, Address pool, Index pool_pages, Address rotary, Index rotary_rows, Index rotary_size,
             Address query_norm, float query_eps, Address key_norm, float key_eps, float key_scale, float value_scale,
             int threads) const {
    Graph::perform(this, [=](const Attention* step) {
      if (rotary) step->batch_.require_rotary(rotary_rows);
      const Layer layer = step->batch_.layer(at<float>(qkv), at<void>(pool), pool_pages, {key_scale, value_scale});
      step->kernels_.store(layer, {at<float>(rotary), rotary_size}, {at<float>(query_norm), query_eps},
                           {at<float>(key_norm), key_eps}, threads);
    });
  }

  void attend(Address qkv, Address pool, Index pool_pages, Index window, float soft_cap, Address sinks, float key_scale,
              float value_scale, Address out, int threads) const {
    Graph::perform(this, [=](const Attention* step) {
      const Layer layer = step->batch_.layer(at<float>(qkv), at<void>(pool), pool_pages, {key_scale, value_scale});
      const auto [reach, blocks, spans, part_starts] = step->batch_.divide(window, threads);
      const AttentionWork work{reach,        soft_cap,            at<float>(sinks),  blocks.data(), Index(blocks.size()),
                               spans.data(), Index(spans.size()), part_starts.data()};
      step->kernels_.attend(layer, work, at<float>(out), threads);
    });
  }

 private:
  Kernels kernels_;
  Batch batch_;
};

void add_norm(const Kernels& kernels, Address residual, Address update, float update_scale, Address weight, float eps,
              Index rows, Index size, Address out, int threads) {
  Graph::perform(nullptr, [=, kernel = kernels.add_norm](const Attention*) {
    kernel(at<float>(residual), at<float>(update), update_scale, {at<float>(weight), eps}, rows, size, at<float>(out),
           threads);
  });
}

void mul_sigmoid(const Kernels& kernels, Address x, Address gate, Index rows, Index size, int threads) {
  Graph::perform(nullptr, [=, kernel = kernels.mul_sigmoid](const Attention*) {
    kernel(at<float>(x), at<float>(gate), rows, size, threads);
  });
}

// A graph reads the plan when it is played. Each of `views` is an address and two strides.
void recur(const Kernels& kernels, std::shared_ptr<States> planned, const std::array<Index, 7>& sizes,
           const std::array<std::array<Index, 3>, 6>& views, Address conv_weight, Address conv_bias, Address rate,
           Address dt_bias, Address skip, Address norm_weight, float eps, float dt_min, float dt_max, Address states,
           Address out, int threads) {
  const auto [tokens, slots, groups, heads, key_size, value_size, conv_size] = sizes;
  require(conv_size > 0, "conv_size must be positive");
  const auto view = [&](int i) { return Strided{at<float>(views[i][0]), views[i][1], views[i][2]}; };
  const RecurrentLayer layer{groups,
                             heads,
                             key_size,
                             value_size,
                             conv_size,
                             view(0),
                             view(1),
                             view(2),
                             view(3),
                             view(4),
                             view(5),
                             at<float>(conv_weight),
                             at<float>(conv_bias),
                             at<float>(rate),
                             at<float>(dt_bias),
                             at<float>(skip),
                             at<float>(norm_weight),
                             eps,
                             dt_min,
                             dt_max,
                             at<float>(states)};
  Graph::perform(nullptr, [=, kernel = kernels.recur, tokens = tokens, slots = slots](const Attention*) {
    kernel(layer, planned->plan(tokens, slots), at<float>(out), threads);
  });
}

}  // namespace
}  // namespace baton

NB_MODULE(_native, module) {
  using namespace baton;
  using Indices = Attention::Indices;
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  bind_machine(module);
  module.def("levels", level_names);
  module.def("find_kernels", find_kernels);
  module.def("route", route_tokens, without_gil);
  module.def("add_gated", add_gated, without_gil);
  nb::class_<Kernels>(module, "Kernels")
      .def("add_norm", add_norm, without_gil)
      .def("mul_sigmoid", mul_sigmoid, without_gil)
      .def("recur", recur, without_gil);
  nb::class_<States>(module, "States").def(nb::init<>()).def("replace", &States::replace);
  nb::class_<Weight>(module, "Linear")
      .def("__init__", pack, without_gil)
      .def("apply", multiply, without_gil)
      .def_prop_ro("nbytes", [](const Weight& weight) { return weight.kernels.packed_bytes(weight.packed); })
      .def("rows", unpack_rows, without_gil);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<Index, const std::vector<Weight>&, const std::vector<Weight>&>())
      .def("apply", apply_experts, without_gil);
  nb::class_<LoRA>(module, "LoRA")
      .def(nb::init<Index, const std::vector<Index>&, Index>())
      .def("clear", &LoRA::clear)
      .def("load", &LoRA::load)
      .def("apply", apply_lora, without_gil);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<const Kernels&, Index, Index, Index, Index, Index, Indices, Indices, Indices, Indices, Indices,
                    Indices, Indices>())
      .def("store", &Attention::store, without_gil)
      .def("attend", &Attention::attend, without_gil);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("record", &Graph::record)
      .def("play", &Graph::play, without_gil);
}
