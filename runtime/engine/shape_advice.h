#pragma once

#include <atomic>
#include <string>

#include "runtime/engine/call.h"
#include "runtime/engine/store.h"

namespace kiln::runtime {

/// Tells the user of a wrapper, once, what would save it from compiling each shape. Many threads may use it at once.
class ShapeAdvice {
 public:
  /// For a call that no plan serves. It speaks up after several shapes, or at once where kiln `gives_up` on new ones.
  void note_new_shape(const std::string& name, Call& call, const Store::Version& version, bool gives_up);
  /// For a call that its declared ranges would have served.
  void note_outdated_ranges(const std::string& name, Call& call);

 private:
  std::atomic<bool> told_of_ranges_ = false;
  std::atomic<bool> told_of_change_ = false;
};

}  // namespace kiln::runtime
