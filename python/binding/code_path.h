#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <span>

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// The functions that one run of Python code started, the branches that it took, and the compiled functions that it
/// called, with the names that it gave them. A run that keeps to the path of a watched one can read and change only
/// what that one could, and finding the path costs a small part of what watching does. Every member needs the GIL.
class CodePath {
 public:
  /// Adds what `code` does on this thread.
  void take(c10::function_ref<void()> code);
  /// Takes the `id` of each object with attributes that the run could reach, where it was watched.
  void note_reached(const py::list& owners);
  /// False too where Python gave no events for either.
  [[nodiscard]] bool covers(const CodePath& other) const;

  /// Defines `note_step`, which kiln/_guards/paths.py gives to Python's monitoring.
  static void bind(py::module_& module);

 private:
  static PyObject* note_step(PyObject* self, PyObject* const* arguments, Py_ssize_t count);

  void add_step(std::span<PyObject* const> event);

  ska::flat_hash_set<std::uint64_t> steps_;
  /// The objects of which it read attributes by names that could not be seen, and those that it could reach.
  ska::flat_hash_set<const void*> read_whole_;
  ska::flat_hash_set<const void*> reached_;
  /// Within `take`.
  py::handle tracking_;
  py::handle accessors_;
  bool is_whole_ = false;
};

}  // namespace kiln::python
