#include "python/binding/torch_bridge.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/ScalarOps.h>
#include <kiln/error.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>
#include <new>
#include <string>
#include <utility>

#include "serialize/io/file_error.h"

namespace kiln::python {
namespace {

/// A message may quote bytes of a damaged file.
py::object message_of(const Error& error) {
  return py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "replace"));
}

void set_kiln_error(const char* name, const Error& error) {
  PyErr_SetObject(py::module_::import("kiln._errors").attr(name).ptr(), message_of(error).ptr());
}

void set_file_error(const serialize::FileError& error) {
  const auto path = py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(error.path().c_str()));
  const py::object raised =
      py::module_::import("kiln._errors").attr("file_error")(error.number(), message_of(error), path);
  PyErr_SetObject(py::type::handle_of(raised).ptr(), raised.ptr());
}

}  // namespace

bool is_plain_tensor(py::handle object) { return THPVariable_CheckExact(object.ptr()); }

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

const at::Tensor& tensor_of(py::handle object) {
  if (!is_tensor(object)) throw py::type_error(std::string("expected a tensor, got ") + Py_TYPE(object.ptr())->tp_name);
  return THPVariable_Unpack(object.ptr());
}

py::object wrap(at::Tensor tensor) {
  PyObject* object = THPVariable_Wrap(std::move(tensor));
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::list wrap_all(std::span<const at::Tensor> tensors) {
  py::list list;
  for (const at::Tensor& tensor : tensors) list.append(wrap(tensor));
  return list;
}

at::Tensor tensor_holding(double value) { return at::detail::scalar_tensor_static(value, at::kDouble, at::kCPU); }

bool torch_function_mode_is_active() { return at::impl::torch_function_mode_enabled(); }

bool dynamo_is_active() {
  // Dynamo replaces the frame evaluator for as long as it is active on any thread.
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == &_PyEval_EvalFrameDefault) return false;
  const py::object eval_frame = py::module_::import("torch._C").attr("_dynamo").attr("eval_frame");
  return !eval_frame.attr("get_eval_frame_callback")().is_none();
}

void set_python_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const FormatError& cause) {
    set_kiln_error("FormatError", cause);
  } catch (const InputMismatch& cause) {
    set_kiln_error("InputMismatch", cause);
  } catch (const NotTraceable& cause) {
    set_kiln_error("NotTraceable", cause);
  } catch (const serialize::FileError& cause) {
    set_file_error(cause);
  } catch (const Error& cause) {
    set_kiln_error("Error", cause);
  } catch (py::error_already_set& cause) {
    cause.restore();
  } catch (const py::builtin_exception& cause) {
    cause.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(error);
  }
}

PyObject* translating_errors(c10::function_ref<py::object()> body) {
  py::object result;
  try {
    torch::PyWarningHandler warnings;
    try {
      result = body();
    } catch (...) {
      warnings.set_in_exception();
      throw;
    }
  } catch (const std::exception&) {
    result = py::object();
    set_python_error(std::current_exception());
  }
  return result.release().ptr();
}

}  // namespace kiln::python
