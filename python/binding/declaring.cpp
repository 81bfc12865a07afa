#include "python/binding/declaring.h"

#include <string>
#include <utility>

#include "runtime/declared.h"
#include "runtime/examples.h"
#include "serialize/program/program.h"

namespace kiln::python {
namespace {

using runtime::Call;
using runtime::Engine;

template <typename Use>
void on_example(py::handle host, const py::tuple& args, const py::dict& kwargs, const Use& use) {
  auto& dispatcher = host.cast<Dispatcher&>();
  dispatcher.with_example(host, args, kwargs, [&](Call& call) { use(dispatcher.engine(), call); });
}

runtime::Declaration declaration_from(const std::string& trace, const py::list& captures) {
  runtime::Declaration declaration{serialize::read_lone_trace(trace, captures.size())};
  for (const py::handle capture : captures) declaration.captures.push_back(tensor_of(capture));
  return declaration;
}

py::list inputs_of(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  py::list inputs;
  on_example(host, args, kwargs, [&](Engine& /*engine*/, Call& call) { inputs = wrap_all(call.inputs()); });
  return inputs;
}

/// The other tensors that the original reads.
py::list rehearse(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  py::list captures;
  on_example(host, args, kwargs,
             [&](Engine& engine, Call& call) { captures = wrap_all(engine.rehearse(call).entry.captures); });
  return captures;
}

std::string difference(py::handle host, const py::tuple& args, const py::dict& kwargs, const std::string& trace,
                       const py::list& captures) {
  std::string clause;
  on_example(host, args, kwargs,
             [&](Engine& engine, Call& call) { clause = engine.difference(call, declaration_from(trace, captures)); });
  return clause;
}

void declare(py::handle host, const py::tuple& args, const py::dict& kwargs, const std::string& trace,
             const py::list& captures) {
  on_example(host, args, kwargs,
             [&](Engine& engine, Call& call) { engine.declare(call, declaration_from(trace, captures)); });
}

void warm_up(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  on_example(host, args, kwargs, [](Engine& engine, Call& call) { engine.warm_up(call); });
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

void bind_declaring(py::class_<Dispatcher>& dispatcher) {
  dispatcher.def("inputs_of", &inputs_of)
      .def("rehearse", &rehearse)
      .def("difference", &difference)
      .def("declare", &declare)
      .def("warm_up", &warm_up)
      .def("stored_calls", &stored_calls);
}

}  // namespace kiln::python
