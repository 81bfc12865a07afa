#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// The functions that one run of Python code started, the branches that it took, and the compiled functions that it
/// called. A run that keeps to the path of a watched one can read and change only what that one could, and finding the
/// path costs a small part of what watching does. Every member needs the GIL.
class CodePath {
 public:
  /// Adds what `code` does on this thread.
  void take(c10::function_ref<void()> code);
  /// False too where Python gave no events for either.
  [[nodiscard]] bool covers(const CodePath& other) const;

  /// Defines `note_step`, which kiln/_guards/paths.py gives to Python's monitoring.
  static void bind(py::module_& module);

 private:
  static PyObject* note_step(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

  ska::flat_hash_set<std::uint64_t> steps_;
  bool is_whole_ = false;
};

}  // namespace kiln::python
