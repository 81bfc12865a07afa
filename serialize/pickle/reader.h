#pragma once

#include <memory_resource>
#include <string>
#include <string_view>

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

  [[nodiscard]] std::string_view bytes() const { return bytes_; }
  [[nodiscard]] const Object& root() const { return *root_; }

 private:
  std::string bytes_;
  std::pmr::monotonic_buffer_resource arena_;
  const Object* root_;
};

}  // namespace kiln::serialize::pickle
