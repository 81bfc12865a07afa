#include "python/binding/code_path.h"

#include <algorithm>
#include <utility>

#include "runtime/follow/op_key.h"

namespace kiln::python {
namespace {

thread_local CodePath* thread_path = nullptr;

/// Of a branch's target, of what is called, or of what is raised. A Python function has an event of its own.
std::uint64_t identity_of(PyObject* object) {
  const void* identity = Py_TYPE(object);
  if (PyLong_CheckExact(object)) return PyLong_AsUnsignedLongLongMask(object);
  if (PyCFunction_Check(object)) {
    identity = reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  } else if (PyType_Check(object) || Py_IS_TYPE(object, &PyMethodDescr_Type) ||
             Py_IS_TYPE(object, &PyWrapperDescr_Type)) {
    identity = object;
  } else if (PyMethod_Check(object)) {
    return identity_of(PyMethod_GET_FUNCTION(object));
  }
  return reinterpret_cast<std::uintptr_t>(identity);
}

}  // namespace

PyObject* CodePath::note_step(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (thread_path != nullptr && count >= 2) thread_path->add_step({arguments, static_cast<std::size_t>(count)});
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
  Py_RETURN_NONE;
}

/// Each event gives a code object and an offset in it. A call also gives what is called, and its first argument.
void CodePath::add_step(std::span<PyObject* const> event) {
  std::uint64_t step = follow::hash_with(reinterpret_cast<std::uintptr_t>(event[0]), 0);
  for (std::size_t i = 1; i < std::min<std::size_t>(event.size(), 3); ++i)
    step = follow::hash_with(step, identity_of(event[i]));
  if (event.size() == 4 && !PyFunction_Check(event[2])) {
    // It may be a format, or the name of a module or of an environment variable.
    if (PyUnicode_CheckExact(event[3])) step = follow::hash_with(step, py::hash(event[3]));
    const std::span accessors(PySequence_Fast_ITEMS(accessors_.ptr()), PyTuple_GET_SIZE(accessors_.ptr()));
    if (std::ranges::find(accessors, event[2]) != accessors.end()) {
      const py::object name = tracking_.attr("name_given")(py::handle(event[1]));
      if (name.is_none()) read_whole_.insert(event[3]);
      step = follow::hash_with(step, py::hash(name));
    }
  }
  steps_.insert(step);
}

void CodePath::note_reached(const py::list& owners) {
  for (const py::handle id : owners) reached_.insert(PyLong_AsVoidPtr(id.ptr()));
}

void CodePath::take(c10::function_ref<void()> code) {
  const py::object tracking = py::module_::import("kiln._guards.paths").attr("Tracking")();
  const py::tuple accessors = tracking.attr("accessors");
  tracking_ = tracking;
  accessors_ = accessors;
  CodePath* const outer = std::exchange(thread_path, this);
  const auto stop = [&] {
    thread_path = outer;
    tracking.attr("stop")();
  };
  try {
    // A function of kiln's own starts here, which shows whether events arrive.
    tracking.attr("announce")();
    is_whole_ = !steps_.empty();
    code();
  } catch (const std::exception&) {
    stop();
    throw;
  }
  stop();
}

bool CodePath::covers(const CodePath& other) const {
  const auto is_guarded_whole = [&](const void* owner) {
    return reached_.count(owner) == 0 || read_whole_.count(owner) != 0;
  };
  return is_whole_ && other.is_whole_ && std::ranges::all_of(other.read_whole_, is_guarded_whole) &&
         std::ranges::all_of(other.steps_, [&](std::uint64_t step) { return steps_.count(step) != 0; });
}

void CodePath::bind(py::module_& module) {
  static PyMethodDef method{"note_step", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&note_step)),
                            METH_FASTCALL, nullptr};
  module.attr("note_step") = py::reinterpret_steal<py::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace kiln::python
