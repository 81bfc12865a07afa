#pragma once

#include "python/binding/torch_bridge.h"

namespace kiln::python {

/// While it lives, notes which entries of some dicts are written by threads other than the one that made it, so that a
/// dry run does not take those writes for its own. Every member needs the GIL.
class OtherThreadsWrites {
 public:
  OtherThreadsWrites();
  ~OtherThreadsWrites();
  OtherThreadsWrites(const OtherThreadsWrites&) = delete;
  OtherThreadsWrites& operator=(const OtherThreadsWrites&) = delete;

  static void watch(const py::dict& dict);
  /// Pairs of a dict's `id` and a key that is a string or an integer.
  [[nodiscard]] py::set entries() const { return entries_; }

 private:
  static int on_write(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject* value);

  unsigned long thread_ = PyThread_get_thread_ident();
  py::set entries_;
};

}  // namespace kiln::python
