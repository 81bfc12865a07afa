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
#include "runtime/sizes/ranges.h"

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

/// The inputs' shapes in each call that the trace was recorded from or confirmed by.
std::vector<std::vector<ir::Shape>> seen_shapes(const StoredTrace& stored) {
  const ir::Trace& trace = stored.guarded->trace;
  if (trace.symbols.empty()) return {runtime::example_shapes(stored.guarded->signature)};
  std::vector<std::vector<ir::Shape>> calls;
  calls.reserve(trace.confirmed.size());
  for (const ir::Shape& symbols : trace.confirmed) calls.push_back(input_sizes(stored, symbols));
  return calls;
}

/// Whether `ranges` does all that `other` does, for the sizes that both take.
bool can_stand_for(const StoredTrace& ranges, const StoredTrace& other) {
  const ir::Signature& own = ranges.guarded->signature;
  const ir::Signature& wanted = other.guarded->signature;
  const auto has_layout = [](const ir::InputSpec& example, const ir::InputSpec& input) {
    return runtime::lie_alike(runtime::resized_spec(example, input.sizes), input);
  };
  return runtime::is_same_kind(own, wanted) && std::ranges::equal(own.inputs, wanted.inputs, has_layout) &&
         own.distinct_inputs == wanted.distinct_inputs && wanted.overlaps.empty() &&
         (ranges.guarded->differentiable || !other.guarded->differentiable);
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
         first.guarded->trace.confirmed == second.guarded->trace.confirmed &&
         !ir::part_at_value_guard(first.guarded->trace, second.guarded->trace);
}

void adopt_trace(serialize::State& state, const serialize::State& other, const StoredTrace& stored,
                 const std::string& method) {
  runtime::adopt_trace(state, other, *stored.guarded, method);
}

}  // namespace

void bind_traces(py::module_& module) {
  py::class_<StoredTrace>(module, "StoredTrace")
      .def_property_readonly("modes", [](const StoredTrace& stored) { return stored.guarded->signature.training; })
      .def_property_readonly("symbols", [](const StoredTrace& stored) { return stored.guarded->trace.symbols; })
      .def_property_readonly(
          "input_names",
          [](const StoredTrace& stored) { return runtime::leaf_names(stored.guarded->signature.arguments); })
      .def_property_readonly("is_proven",
                             [](const StoredTrace& stored) { return runtime::is_proven(stored.guarded->trace); })
      .def_property_readonly("autocast",
                             [](const StoredTrace& stored) {
                               const std::optional<ir::DType>& dtype = stored.guarded->signature.autocast;
                               return dtype ? std::optional(name_of(*dtype)) : std::nullopt;
                             })
      .def("seen_shapes", &seen_shapes)
      .def("takes_shapes",
           [](const StoredTrace& stored, const std::vector<ir::Shape>& shapes) {
             return runtime::takes_shapes(*stored.guarded, shapes);
           })
      .def("is_same_kind",
           [](const StoredTrace& first, const StoredTrace& second) {
             return runtime::is_same_kind(first.guarded->signature, second.guarded->signature);
           })
      .def("can_stand_for", &can_stand_for)
      .def("input_sizes", &input_sizes)
      .def("in_modes", &in_modes)
      .def("made_up_calls", &made_up_calls)
      .def("has_same_ops", &has_same_ops)
      .def("serves_same_calls", &serves_same_calls)
      .def("__str__", [](const StoredTrace& stored) { return runtime::describe(*stored.guarded); });
  module.def("traces_of", [](const serialize::State& state) { return stored_traces(state.traces); });
  module.def("traces_of", [](Dispatcher& dispatcher) { return stored_traces(dispatcher.engine().traces()); });
  module.def("adopt_trace", &adopt_trace, py::arg("state"), py::arg("other"), py::arg("trace"), py::arg("method") = "");
  module.def("drop_trace",
             [](serialize::State& state, const StoredTrace& stored) { std::erase(state.traces, stored.guarded); });
  module.def("outputs_of", &Flattener::outputs_of);
}

}  // namespace kiln::python
