#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "serialize/contents.h"
#include "serialize/pickle/reader.h"

/// A Python original's bytes may end in an appendix: data that can be read without running code, and that the table
/// lacks. It travels inside those bytes, so whatever carries an original keeps it. docs/file-format.md describes it.
namespace kiln::serialize {

class TorchFileWriter;

struct OriginalParts {
  /// Empty where the original could not be pickled.
  std::string_view pickle;
  std::string_view appendix;
};

/// Views of `original`'s bytes, both empty without one.
OriginalParts split_original(const std::optional<OpaqueOriginal>& original);
std::string join_original(OriginalParts parts);

/// What the original's own `state_dict()` gave, where the table does not say all of it.
class PythonStateDict {
 public:
  explicit PythonStateDict(const std::optional<OpaqueOriginal>& original);

  [[nodiscard]] bool exists() const { return pieces_ != nullptr; }
  /// Whether it has other keys or values than the table's parameters and persistent buffers.
  [[nodiscard]] bool differs_from_table() const { return differs_from_table_; }
  /// Pushes it, with the tensors that `contents` holds now.
  void push(TorchFileWriter& file, const Contents& contents) const;

 private:
  std::optional<pickle::Document> appendix_;
  const pickle::Object* pieces_ = nullptr;
  bool differs_from_table_ = false;
};

}  // namespace kiln::serialize
