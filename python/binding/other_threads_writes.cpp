#include "python/binding/other_threads_writes.h"

#include <vector>

namespace kiln::python {
namespace {

std::vector<OtherThreadsWrites*>& living() {
  // Never destroyed: dicts are still written while the process exits.
  static auto* const all = new std::vector<OtherThreadsWrites*>;
  return *all;
}

}  // namespace

OtherThreadsWrites::OtherThreadsWrites() { living().push_back(this); }

OtherThreadsWrites::~OtherThreadsWrites() { std::erase(living(), this); }

void OtherThreadsWrites::watch(const py::dict& dict) {
  static const int watcher = PyDict_AddWatcher(on_write);
  // Other libraries may have taken all of Python's few watchers.
  if (watcher < 0 || PyDict_Watch(watcher, dict.ptr()) != 0) PyErr_Clear();
}

int OtherThreadsWrites::on_write(PyDict_WatchEvent /*event*/, PyObject* dict, PyObject* key, PyObject* /*value*/) {
  // Hashing any other key could run Python code in the middle of the write.
  if (key == nullptr || (!PyUnicode_CheckExact(key) && !PyLong_CheckExact(key))) return 0;
  for (const OtherThreadsWrites* writes : living()) {
    if (writes->thread_ == PyThread_get_thread_ident()) continue;
    const auto entry = py::reinterpret_steal<py::object>(Py_BuildValue("(NO)", PyLong_FromVoidPtr(dict), key));
    if (!entry || PySet_Add(writes->entries_.ptr(), entry.ptr()) != 0) return -1;
  }
  return 0;
}

}  // namespace kiln::python
