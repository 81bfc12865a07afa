#include "python/binding/declaring.h"

#include <string>
#include <utility>

#include "serialize/program/program.h"

namespace kiln::python {
namespace {

using runtime::Call;
using runtime::Engine;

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
py::list dry_run(py::handle host, const py::tuple& args, const py::dict& kwargs) {
  py::list captures;
  on_example(host, args, kwargs,
             [&](Engine& engine, Call& call) { captures = wrap_all(engine.dry_run(call).entry.trace.captures); });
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

}  // namespace

void bind_declaring(py::class_<Dispatcher>& dispatcher) {
  dispatcher.def("inputs_of", &inputs_of)
      .def("dry_run", &dry_run)
      .def("difference", &difference)
      .def("declare", &declare);
}

}  // namespace kiln::python
