#pragma once

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// Stored traces as Python objects, for recording their calls again once their guards no longer hold.
void bind_traces(py::module_& module);

}  // namespace kiln::python
