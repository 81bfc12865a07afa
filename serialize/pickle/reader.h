#pragma once

#include <deque>
#include <string>

#include "serialize/pickle/object.h"

namespace kiln::serialize::pickle {

/// A parsed pickle, which owns its objects. Parsing runs no code and uses no recursion.
class Document {
 public:
  /// Throws `FormatError` for anything but a well-formed pickle within the limits.
  explicit Document(std::string bytes);
  Document(const Document&) = delete;
  Document& operator=(const Document&) = delete;
  ~Document() = default;

  [[nodiscard]] const Object& root() const { return *root_; }

 private:
  std::string bytes_;
  std::deque<Object> objects_;
  const Object* root_;
};

}  // namespace kiln::serialize::pickle
