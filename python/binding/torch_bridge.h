#pragma once

#include <ATen/core/TensorBody.h>
#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>

#include <exception>
#include <span>

// What kiln needs of PyTorch's own Python layer, whose headers are slow to compile. All of it needs the GIL.
namespace kiln::python {

namespace py = pybind11;

/// Whether `object` is a `Tensor` or `Parameter`, and not of a subclass that could override an op.
bool is_plain_tensor(py::handle object);
bool is_tensor(py::handle object);
/// Throws `TypeError` unless `object` is a tensor.
const at::Tensor& tensor_of(py::handle object);
/// The tensor's own Python object, where it has one already.
py::object wrap(at::Tensor tensor);
py::list wrap_all(std::span<const at::Tensor> tensors);
/// A 0-d float64 tensor, made without an op that a mode could see.
at::Tensor tensor_holding(double value);

bool torch_function_mode_is_active();
bool dynamo_is_active();

/// Sets Python's error to what eager PyTorch, or for kiln's own errors the `kiln` package, raises for `error`.
void set_python_error(const std::exception_ptr& error);

/// The body of a CPython function: gives a new reference, or null with the error set. LibTorch's warnings become
/// Python's.
PyObject* translating_errors(c10::function_ref<py::object()> body);

}  // namespace kiln::python
