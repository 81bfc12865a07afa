#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "compiler/ir/identical.h"
#include "compiler/ir/open_sizes.h"
#include "python/binding/bindings.h"
#include "python/binding/dispatcher.h"
#include "runtime/sizes/describe.h"
#include "runtime/sizes/examples.h"

namespace kiln::python {
namespace {

/// It holds no tensor: its captures number the rows of a table that may be gone.
struct StoredTrace {
  std::shared_ptr<const ir::GuardedTrace> guarded;
};

std::vector<StoredTrace> stored_traces(const std::vector<std::shared_ptr<const ir::GuardedTrace>>& traces) {
  std::vector<StoredTrace> stored;
  stored.reserve(traces.size());
  for (const auto& guarded : traces) stored.push_back({guarded});
  return stored;
}

/// Calls with made-up values that fit the trace, as `(args, kwargs)` for a function with these `Parameters`.
py::list made_up_calls(const StoredTrace& stored, std::string parameters) {
  const ir::Tree& call = stored.guarded->signature.arguments;
  // A signature does not say how the arguments were given, so as many as can go by position do.
  const ir::Tree by_position = positional_call(Parameters(std::move(parameters)), call.keys.size());
  ir::Tree args{.kind = ir::Tree::Kind::Tuple};
  ir::Tree kwargs{.kind = ir::Tree::Kind::Dict};
  for (std::size_t i = 0; i < call.keys.size(); ++i) {
    const bool is_named = std::holds_alternative<std::string>(call.keys[i].value);
    if (!kwargs.keys.empty() || (is_named && call.keys[i] != by_position.keys[i])) kwargs.keys.push_back(call.keys[i]);
    (kwargs.keys.empty() ? args : kwargs).children.push_back(call.children.at(i));
  }
  const ir::Tree both{.kind = ir::Tree::Kind::Tuple, .children = {args, kwargs}};
  py::list calls;
  runtime::warm_up_on_examples(*stored.guarded, [&](std::vector<at::Tensor> inputs) {
    calls.append(rebuild(both, std::move(inputs), Flattener()));
  });
  return calls;
}

std::vector<ir::Shape> input_sizes(const StoredTrace& stored, const ir::Shape& symbols) {
  const ir::Trace& trace = stored.guarded->trace;
  if (symbols.empty() || symbols.size() != trace.symbols.size()) throw py::value_error("give each symbol a value");
  std::vector<ir::Shape> sizes;
  sizes.reserve(trace.inputs.size());
  for (const ir::ValueId input : trace.inputs) {
    sizes.push_back(ir::specialize(trace.sizes[input], symbols).value_or(ir::Shape()));
  }
  return sizes;
}

StoredTrace in_modes(const StoredTrace& stored, std::vector<bool> modes) {
  auto guarded = std::make_shared<ir::GuardedTrace>(*stored.guarded);
  guarded->signature.training = std::move(modes);
  return {std::move(guarded)};
}

bool has_same_ops(const StoredTrace& first, const StoredTrace& second) {
  const auto without_rows = [](ir::GuardedTrace guarded) {
    for (ir::Capture& capture : guarded.trace.captures) capture.tensor = 0;
    return guarded;
  };
  return ir::identical(first.guarded->signature, second.guarded->signature) &&
         ir::identical(without_rows(*first.guarded), without_rows(*second.guarded));
}

/// The same signature, the same ranges, and the same side of each value guard.
bool serves_same_calls(const StoredTrace& first, const StoredTrace& second) {
  return ir::identical(first.guarded->signature, second.guarded->signature) &&
         first.guarded->trace.symbols == second.guarded->trace.symbols &&
         !ir::part_at_value_guard(first.guarded->trace, second.guarded->trace);
}

/// Adds one of `other`'s traces to `state`, with rows for the tensors that only it reads.
void adopt_trace(serialize::State& state, const serialize::State& other, const StoredTrace& stored) {
  using serialize::TableEntry;
  auto guarded = std::make_shared<ir::GuardedTrace>(*stored.guarded);
  for (ir::Capture& capture : guarded->trace.captures) {
    const TableEntry& wanted = other.tensors.at(capture.tensor);
    const auto holds_it = [&](const TableEntry& row) { return row.tensor.is_same(wanted.tensor); };
    capture.tensor = static_cast<ir::TensorId>(std::ranges::find_if(state.tensors, holds_it) - state.tensors.begin());
    if (std::cmp_less(capture.tensor, state.tensors.size())) continue;
    std::string name = "constant" + std::to_string(capture.tensor);
    while (std::ranges::count(state.tensors, name, &TableEntry::name) > 0) name.insert(0, "_");
    state.tensors.push_back({TableEntry::Kind::Constant, std::move(name), wanted.tensor});
  }
  state.traces.push_back(std::move(guarded));
}

}  // namespace

void bind_traces(py::module_& module) {
  py::class_<StoredTrace>(module, "StoredTrace")
      .def_property_readonly("modes", [](const StoredTrace& stored) { return stored.guarded->signature.training; })
      .def_property_readonly("symbols", [](const StoredTrace& stored) { return stored.guarded->trace.symbols; })
      .def("input_sizes", &input_sizes)
      .def("in_modes", &in_modes)
      .def("made_up_calls", &made_up_calls)
      .def("has_same_ops", &has_same_ops)
      .def("serves_same_calls", &serves_same_calls)
      .def("__str__", [](const StoredTrace& stored) { return runtime::describe(*stored.guarded); });
  module.def("traces_of", [](const serialize::State& state) { return stored_traces(state.traces); });
  module.def("traces_of", [](Dispatcher& dispatcher) { return stored_traces(dispatcher.engine().traces()); });
  module.def("adopt_trace", &adopt_trace);
}

}  // namespace kiln::python
