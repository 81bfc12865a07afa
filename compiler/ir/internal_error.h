#pragma once

#include <stdexcept>
#include <string>

namespace kiln::ir {

/// A broken invariant: a fault in kiln, never in the caller's model or input.
class InternalError : public std::logic_error {
 public:
  explicit InternalError(const std::string& what)
      : std::logic_error("kiln internal error (please report it): " + what) {}
};

inline void check(bool invariant, const char* what) {
  if (!invariant) throw InternalError(what);
}

}  // namespace kiln::ir
