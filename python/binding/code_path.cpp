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

/// Each event gives a code object and an offset in it, and all but a function's start give more.
PyObject* CodePath::note_step(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t count) {
  if (thread_path != nullptr && count >= 2) {
    std::uint64_t step = follow::hash_with(reinterpret_cast<std::uintptr_t>(arguments[0]), 0);
    for (Py_ssize_t i = 1; i < std::min<Py_ssize_t>(count, 3); ++i)
      step = follow::hash_with(step, identity_of(arguments[i]));
    thread_path->steps_.insert(step);
  }
  Py_RETURN_NONE;
}

void CodePath::take(c10::function_ref<void()> code) {
  const py::object tracking = py::module_::import("kiln._guards.paths").attr("Tracking")();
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
  return is_whole_ && other.is_whole_ &&
         std::ranges::all_of(other.steps_, [&](std::uint64_t step) { return steps_.count(step) != 0; });
}

void CodePath::bind(py::module_& module) {
  static PyMethodDef method{"note_step", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&note_step)),
                            METH_FASTCALL, nullptr};
  module.attr("note_step") = py::reinterpret_steal<py::object>(PyCFunction_New(&method, nullptr));
}

}  // namespace kiln::python
