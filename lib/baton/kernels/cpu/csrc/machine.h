#pragma once

#include <nanobind/nanobind.h>

namespace baton {

// Adds to the module what workers need to share a machine's cores and their weights.
void bind_machine(nanobind::module_& module);

}  // namespace baton
