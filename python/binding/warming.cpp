#include "python/binding/warming.h"

#include <algorithm>
#include <string>
#include <utility>

#include "runtime/sizes/examples.h"

namespace kiln::python {
namespace {

void record_example(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  on_example(host, args, kwargs, [](runtime::Engine& engine, runtime::Call& call) { engine.record_example(call); });
}

void warm_up(py::handle host, const py::tuple& args, const py::dict& kwargs, bool made_up) {
  const auto example = made_up ? runtime::Example::MadeUp : runtime::Example::Given;
  on_example(host, args, kwargs, [&](runtime::Engine& engine, runtime::Call& call) { engine.warm_up(call, example); });
}

/// For each stored trace in the present modes, the calls that reach its plans, as their arguments' names and values.
py::list stored_calls(py::handle host) {
  const auto modes = host.attr("modes")().cast<py::list>();
  const auto is_mode = [](bool training, py::handle mode) { return training == mode.cast<bool>(); };
  py::list calls;
  for (const auto& guarded : host.cast<Dispatcher&>().engine().traces()) {
    const std::vector<bool>& training = guarded->signature.training;
    if (!std::equal(training.begin(), training.end(), modes.begin(), modes.end(), is_mode)) continue;
    const ir::Tree& call = guarded->signature.arguments;
    const ir::Tree values{.kind = ir::Tree::Kind::List, .children = call.children};
    py::list names;
    for (const ir::Argument& key : call.keys) {
      const auto* name = std::get_if<std::string>(&key.value);
      names.append(name != nullptr ? py::object(py::str(*name)) : py::none());
    }
    runtime::warm_up_on_examples(*guarded, [&](std::vector<at::Tensor> inputs) {
      calls.append(py::make_tuple(names, rebuild(values, std::move(inputs), Flattener())));
    });
  }
  return calls;
}

}  // namespace

void bind_warming(py::class_<Dispatcher>& dispatcher) {
  dispatcher.def("record_example", &record_example)
      .def("warm_up", &warm_up, py::arg("args"), py::arg("kwargs"), py::kw_only(), py::arg("made_up"))
      .def("stored_calls", &stored_calls);
}

}  // namespace kiln::python
