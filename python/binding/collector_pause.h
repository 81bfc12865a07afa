#pragma once

#include <pybind11/pybind11.h>

namespace kiln::python {

/// Guards are thousands of small objects. Making them would set off enough young collections to bring on a full one,
/// which takes a process with large libraries longer than compiling does.
class CollectorPause {
 public:
  CollectorPause() : was_enabled_(PyGC_Disable() != 0) {}
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }
  CollectorPause(const CollectorPause&) = delete;
  CollectorPause& operator=(const CollectorPause&) = delete;

 private:
  bool was_enabled_;
};

}  // namespace kiln::python
