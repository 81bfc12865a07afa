#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/python_variable.h>

#include <unordered_map>
#include <vector>

#include "runtime/plan/holders.h"

namespace kiln::python {
namespace {

/// How often dicts, lists and tuples refer to each tensor.
std::unordered_map<PyObject*, Py_ssize_t> count_contained_tensors(const pybind11::list& objects) {
  std::unordered_map<PyObject*, Py_ssize_t> counts;
  const auto count = [&](PyObject* item) {
    if (item != nullptr && PyObject_TypeCheck(item, reinterpret_cast<PyTypeObject*>(THPVariableClass))) ++counts[item];
  };
  for (const pybind11::handle object : objects) {
    if (PyDict_Check(object.ptr())) {
      PyObject* value = nullptr;
      for (Py_ssize_t at = 0; PyDict_Next(object.ptr(), &at, nullptr, &value) != 0;) count(value);
    } else if (PyList_Check(object.ptr()) || PyTuple_Check(object.ptr())) {
      for (Py_ssize_t at = 0; at < Py_SIZE(object.ptr()); ++at) count(PySequence_Fast_ITEMS(object.ptr())[at]);
    }
  }
  return counts;
}

std::vector<const c10::TensorImpl*> find_script_weights(const pybind11::list& objects) {
  const pybind11::object script_module = pybind11::module_::import("torch.jit._script").attr("RecursiveScriptModule");
  std::vector<const c10::TensorImpl*> weights;
  for (const pybind11::handle object : objects) {
    if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(script_module.ptr()))) continue;
    for (const char* table : {"_parameters", "_buffers"}) {
      for (const pybind11::handle weight : pybind11::getattr(object, table, pybind11::dict()).attr("values")()) {
        if (THPVariable_Check(weight.ptr())) weights.push_back(THPVariable_Unpack(weight.ptr()).unsafeGetTensorImpl());
      }
    }
  }
  return weights;
}

/// `numpy()` gives each array a tensor of its own as its base, so one that a container holds is not an array's. Where a
/// program has put an array's base in a container, the array's reference is one more than these explain.
void take_census(c10::function_ref<void(const runtime::Census&)> use) {
  const pybind11::gil_scoped_acquire gil;
  const pybind11::list objects = pybind11::module_::import("gc").attr("get_objects")();
  runtime::Census census{.in_native_modules = find_script_weights(objects)};
  for (const auto& [object, references] : count_contained_tensors(objects)) {
    const at::Tensor& tensor = THPVariable_Unpack(object);
    if (!tensor.defined()) continue;
    // One more is from `objects`, and one from the tensor itself while C++ refers to it.
    if (Py_REFCNT(object) <= references + 1 + (tensor.use_count() > 1 ? 1 : 0)) {
      census.plain.push_back(tensor.unsafeGetTensorImpl());
    }
  }
  use(census);
}

[[maybe_unused]] const runtime::TensorCensus registered_census = runtime::host_census() = take_census;

}  // namespace
}  // namespace kiln::python
