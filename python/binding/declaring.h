#pragma once

#include "python/binding/dispatcher.h"

namespace kiln::python {

/// Adds the methods with which a host declares ranges of sizes.
void bind_declaring(py::class_<Dispatcher>& dispatcher);

}  // namespace kiln::python
