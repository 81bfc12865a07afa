#pragma once

#include <c10/util/Exception.h>

#include <new>
#include <string>
#include <string_view>

namespace kiln::runtime {

/// Why a plan could not be built.
struct BuildFailure {
  explicit BuildFailure(const std::exception& error) {
    const std::string_view text = error.what();
    may_pass = dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
               dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
               text.find("allocate memory") != std::string_view::npos;
    reason = may_pass ? "memory ran out while it was compiled"
                      : "compiling it failed: " + std::string(text.substr(0, text.find('\n')));
  }

  /// A clause that follows "because".
  std::string reason;
  /// The next attempt may succeed.
  bool may_pass = false;
};

}  // namespace kiln::runtime
