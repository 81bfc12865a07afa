#include <pybind11/stl.h>

#include <sstream>
#include <utility>

#include "python/binding/bindings.h"
#include "python/binding/code_path.h"
#include "python/binding/dispatcher.h"
#include "python/binding/other_threads_writes.h"
#include "runtime/follow/follower.h"
#include "runtime/record/interception.h"

namespace kiln::python {
namespace {

/// As `host.cast<Dispatcher&>()`, without pybind11's search of its tables.
Dispatcher& dispatcher_of(PyObject* host) {
  static auto* const type = reinterpret_cast<PyTypeObject*>(py::type::of<Dispatcher>().ptr());
  if (PyObject_TypeCheck(host, type) != 0) {
    const auto value = reinterpret_cast<py::detail::instance*>(host)->get_value_and_holder();
    if (auto* dispatcher = value.value_ptr<Dispatcher>()) return *dispatcher;
  }
  throw py::type_error("expected the host of a wrapper");
}

/// `call(host, module, args, kwargs)`. It bypasses pybind11's argument parsing, which would cost more than all the
/// rest.
PyObject* call_host(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  return translating_errors([&] {
    if (count != 4 || !PyTuple_CheckExact(arguments[2]) || !PyDict_CheckExact(arguments[3])) {
      throw py::type_error("call takes a host, a module or None, a tuple and a dict");
    }
    return dispatcher_of(arguments[0]).call(arguments[0], arguments[1], arguments[2], arguments[3]);
  });
}

/// Guards refer to the original's state, which may refer to the wrapper, so the collector must see through them.
void make_collectable(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::handle(self).cast<Dispatcher&>().traverse(visit, arg) : 0;
  };
  type.tp_clear = [](PyObject* self) {
    if (py::detail::is_holder_constructed(self)) py::handle(self).cast<Dispatcher&>().clear();
    return 0;
  };
}

/// The arguments of the traces as a `Parameters` text, for a wrapper that has no original to ask.
std::string traced_parameters(Dispatcher& dispatcher) {
  const auto traces = dispatcher.engine().traces();
  return traces.empty() ? std::string() : traces.front()->signature.arguments.type;
}

void bind_report(py::module_& module) {
  const auto text = [](const Report& report) { return (std::ostringstream() << report).str(); };
  py::class_<Report>(module, "Report", "What a wrapper has done in this process. It prints for a person.")
      .def(py::init<>())
      .def_readwrite("name", &Report::name)
      .def_readwrite("traces", &Report::traces)
      .def_readwrite("compilations", &Report::compilations)
      .def_readwrite("compiled_calls", &Report::compiled_calls)
      .def_readwrite("fallback_calls", &Report::fallback_calls)
      .def_readwrite("fallback_reasons", &Report::fallback_reasons)
      .def_readwrite("jit_ops", &Report::jit_ops)
      .def_readwrite("aten_ops", &Report::aten_ops)
      .def_readwrite("signatures", &Report::signatures)
      .def_readwrite("compile_seconds", &Report::compile_seconds)
      .def_readwrite("compiled_backward_passes", &Report::compiled_backward_passes)
      .def_readwrite("followed_calls", &Report::followed_calls)
      .def_readwrite("follow_reasons", &Report::follow_reasons)
      .def("__str__", text);
}

void bind_dispatcher(py::module_& module) {
  py::class_<runtime::Commons>(module, "Commons").def(py::init()).def("for_session", &runtime::Commons::for_session);
  py::class_<Dispatcher> dispatcher(module, "Dispatcher", py::custom_type_setup(make_collectable));
  bind_examples(dispatcher);
  dispatcher.def(py::init<const serialize::State&, bool, const py::list&, const runtime::Commons&>())
      .def("bind", &Dispatcher::bind)
      .def("snapshot", &Dispatcher::snapshot)
      .def_readwrite("has_adapter", &Dispatcher::has_adapter)
      .def_readonly("goes_backward", &Dispatcher::goes_backward)
      .def("commons", [](Dispatcher& self) { return self.engine().commons(); })
      .def("call_compiled", &Dispatcher::call_compiled)
      .def("follow", &Dispatcher::follow)
      .def("reason_for_no_trace", [](Dispatcher& self) { return self.engine().reason_for_no_trace(); })
      .def("report", [](Dispatcher& self) { return self.engine().report(); })
      .def("reset", [](Dispatcher& self) { self.engine().reset(); })
      .def("options", [](Dispatcher& self) { return self.engine().options(); })
      .def("traced_parameters", &traced_parameters);

  static PyMethodDef call{"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&call_host)),
                          METH_FASTCALL, nullptr};
  module.attr("call") = py::reinterpret_steal<py::object>(PyCFunction_New(&call, nullptr));
}

}  // namespace
}  // namespace kiln::python

PYBIND11_MODULE(_C, module) {
  using namespace kiln::python;  // NOLINT(google-build-using-namespace)
                                 // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  py::register_local_exception_translator([](std::exception_ptr error) { set_python_error(error); });
  bind_ir(module);
  bind_state(module);
  bind_traces(module);
  bind_generation(module);
  bind_report(module);
  bind_profile(module);
  bind_dispatcher(module);
  CodePath::bind(module);
  using ChangeKind = kiln::runtime::HostChanges::Kind;
  py::enum_<ChangeKind>(module, "ChangeKind")
      .value("NONE", ChangeKind::None)
      .value("FILL", ChangeKind::Fill)
      .value("REBUILD", ChangeKind::Rebuild)
      .value("ADVANCE", ChangeKind::Advance);
  module.def("tensors_in", &tensors_in);
  module.def("with_tensors", &with_tensors);
  py::class_<OtherThreadsWrites>(module, "OtherThreadsWrites")
      .def(py::init())
      .def_static("watch", &OtherThreadsWrites::watch)
      .def("entries", &OtherThreadsWrites::entries);
  module.def("let_go_of_operands", &kiln::follow::Follower::let_go_of_operands);
  module.def("unrecorded", [](const pybind11::object& work) {
    const kiln::record::Interception::Pause unrecorded;
    return work();
  });
  module.def("ops_recorded", &kiln::record::Interception::ops_recorded);
  module.def("same_value", &same_value);
  module.def("failing_checks", [](const py::list& checks) { return StateGuard(checks).failing(); });
}
