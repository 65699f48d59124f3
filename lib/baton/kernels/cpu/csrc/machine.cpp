#include "machine.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "cores.h"
#include "memory.h"

namespace nb = nanobind;

namespace baton {

void bind_machine(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  module.def("join_core_table", [](std::uintptr_t table, int worker, int ranks) {
    join_core_table(reinterpret_cast<void*>(table), worker, ranks);
  });
  module.def("allowed_threads", [] { return allowed_threads(monotonic_nanoseconds()); });
  module.def("collect_blocks", collect_blocks);
  module.def("take_finished_blocks", take_finished_blocks);
  nb::class_<WeightBlock>(module, "WeightBlock")
      .def("digest", &WeightBlock::digest)
      .def("copy_to", &WeightBlock::copy_to, without_gil)
      .def("replace_with", &WeightBlock::replace_with, without_gil);
}

}  // namespace baton
