#pragma once

#include <vector>

#include "python/binding/torch_bridge.h"
#include "serialize/program/state.h"

/// The parts of the extension module, each in a file of its own.
namespace kiln::python {

class Dispatcher;

/// The enumerations that Python shares with the core, and the types from which it builds a trace with symbols.
void bind_ir(py::module_& module);
/// Defines `State`, with its saving and loading.
void bind_state(py::module_& module);
/// From a list of `Row`.
std::vector<serialize::TableEntry> table_from(const py::list& rows);
/// Stored traces as Python objects, for recording their calls again once their guards no longer hold.
void bind_traces(py::module_& module);
/// A file's generation settings, the decoder that runs its traces, and the decoder's filter for top-p sampling.
void bind_generation(py::module_& module);
void bind_profile(py::module_& module);
/// The methods that take an example call: those that declare ranges of sizes, and those that warm up.
void bind_examples(py::class_<Dispatcher>& dispatcher);

}  // namespace kiln::python
