#include <string>

#include "python/binding/bindings.h"
#include "python/binding/dispatcher.h"

namespace kiln::python {
namespace {

using runtime::Call;

runtime::Declaration declaration_from(const ir::Trace& trace, const py::list& captures) {
  runtime::Declaration declaration{trace};
  for (const py::handle capture : captures) declaration.captures.push_back(tensor_of(capture));
  return declaration;
}

py::list inputs_of(Dispatcher& host, const py::tuple& args, const py::dict& kwargs) {
  py::list inputs;
  host.with_example(args, kwargs, [&](Call& call) { inputs = wrap_all(call.inputs()); });
  return inputs;
}

/// The other tensors that the original reads.
py::list dry_run(Dispatcher& host, const py::tuple& args, const py::dict& kwargs) {
  py::list captures;
  host.with_example(args, kwargs,
                    [&](Call& call) { captures = wrap_all(host.engine().dry_run(call).entry.trace.captures); });
  return captures;
}

std::string difference(Dispatcher& host, const py::tuple& args, const py::dict& kwargs, const ir::Trace& trace,
                       const py::list& captures) {
  std::string clause;
  host.with_example(args, kwargs,
                    [&](Call& call) { clause = host.engine().difference(call, declaration_from(trace, captures)); });
  return clause;
}

void declare(Dispatcher& host, const py::tuple& args, const py::dict& kwargs, const ir::Trace& trace,
             const py::list& captures) {
  host.with_example(args, kwargs, [&](Call& call) { host.engine().declare(call, declaration_from(trace, captures)); });
}

void record_example(Dispatcher& host, const py::tuple& args, const py::dict& kwargs) {
  host.with_example(args, kwargs, [&](Call& call) { host.engine().record_example(call); });
}

std::string rehearse(Dispatcher& host, const py::tuple& args, const py::dict& kwargs) {
  std::string clause;
  const auto once = [&] {
    host.with_example(args, kwargs, [&](Call& call) { clause = host.engine().rehearse(call); });
  };
  once();
  if (host.has_met_new_path) once();
  return clause;
}

void warm_up(Dispatcher& host, const py::tuple& args, const py::dict& kwargs, bool made_up) {
  const runtime::Example example = made_up ? runtime::Example::MadeUp : runtime::Example::Given;
  host.with_example(args, kwargs, [&](Call& call) { host.engine().warm_up(call, example); });
}

}  // namespace

void bind_examples(py::class_<Dispatcher>& dispatcher) {
  dispatcher.def("inputs_of", &inputs_of)
      .def("dry_run", &dry_run)
      .def("difference", &difference)
      .def("declare", &declare)
      .def("record_example", &record_example)
      .def("rehearse", &rehearse)
      .def("warm_up", &warm_up, py::arg("args"), py::arg("kwargs"), py::kw_only(), py::arg("made_up"));
}

}  // namespace kiln::python
