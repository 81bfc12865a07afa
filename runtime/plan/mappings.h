#pragma once

#include <c10/core/StorageImpl.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace kiln::runtime {

/// A copy-on-write mapping of a file, as mapped weights lie in, and the file as it was when this was made. A write to
/// the file shows in every page that the process has not written itself.
class MappedFile {
 public:
  /// Null where the storage lies elsewhere, where it only borrows the memory, or where the system won't say.
  static std::shared_ptr<const MappedFile> under(c10::StorageImpl& storage);

  /// It takes one system call.
  [[nodiscard]] bool is_unchanged() const { return path_.empty() || stamp_of(path_) == stamp_; }

  /// Whether the file had changed so lately that a further write might leave its time stamp as it is.
  [[nodiscard]] bool is_fresh() const;

  /// Throws where `bytes` lie in the mapping but past the file's end, since reading them would end the process.
  void require_in_file(std::span<const std::byte> bytes) const;

 private:
  struct Stamp {
    std::uint64_t inode = 0;
    std::uint64_t size = 0;
    std::chrono::nanoseconds changed{};
    bool operator==(const Stamp&) const = default;
  };

  static Stamp stamp_of(const std::string& path);
  static std::optional<MappedFile> find(const void* address);
  [[nodiscard]] bool contains(const void* address) const;

  std::uintptr_t begin_ = 0;
  std::uintptr_t end_ = 0;
  std::uint64_t file_offset_ = 0;
  /// Empty for a file that was deleted or replaced, which nobody can open any more.
  std::string path_;
  Stamp stamp_;
};

}  // namespace kiln::runtime
