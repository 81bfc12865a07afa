#pragma once

#include "python/binding/dispatcher.h"

namespace kiln::python {

/// Adds the methods with which a host traces and compiles ahead of the user's calls.
void bind_warming(py::class_<Dispatcher>& dispatcher);

}  // namespace kiln::python
