#pragma once

#include <pybind11/pybind11.h>

namespace kiln::python {

/// Adds `Profile` and `profile_calls`.
void bind_profile(pybind11::module_& module);

}  // namespace kiln::python
