#pragma once

#include <vector>

#include "python/binding/torch_bridge.h"
#include "serialize/state.h"

namespace kiln::python {

/// From Python's `(kind, name, tensor)` rows.
std::vector<serialize::TableEntry> table_from(const py::list& rows);

/// Defines `State`, with its saving and loading.
void bind_state(py::module_& module);

}  // namespace kiln::python
