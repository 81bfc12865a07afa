#pragma once

#include <string_view>

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// With a number after it, the `Tree::type` of a result that is that container of the call's arguments.
inline constexpr std::string_view kArgumentType = "kiln:argument/";
/// The `Tree::type` of a root whose first child is the result, and whose others are arguments that were changed.
inline constexpr std::string_view kUpdatesType = "kiln:updates";
/// The `Tree::type` of a tensor that holds a float argument.
inline constexpr std::string_view kFloatType = "builtins:float";

/// The Python half of flattening, which knows the containers and constants that are not built in.
inline py::handle records_module() {
  // Never released, since it may be needed until the interpreter is gone.
  static PyObject* module = nullptr;
  if (module == nullptr) module = py::module_::import("kiln._records").release().ptr();
  return module;
}

}  // namespace kiln::python
