#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>

namespace kiln::serialize {

/// Bytes that can be read in any order.
class Source {
 public:
  explicit Source(std::uint64_t size) : size_(size) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Both throw `FormatError` for a range that passes the end.
  void read_into(std::uint64_t offset, std::span<char> destination);
  std::string read(std::uint64_t offset, std::uint64_t count);

  /// All the bytes as private, writable memory that outlives the source. Null where they cannot be mapped.
  virtual std::shared_ptr<char> map() { return nullptr; }

 private:
  void check_range(std::uint64_t offset, std::uint64_t count) const;
  virtual void copy(std::uint64_t offset, std::span<char> destination) = 0;

  std::uint64_t size_;
};

/// Throws `FormatError` for a folder, and `kiln::Error` where the path cannot be opened.
std::unique_ptr<Source> open_source(const std::filesystem::path& path);
/// The bytes from the stream's position on. The stream must outlive the source.
std::unique_ptr<Source> open_source(std::istream& stream);

}  // namespace kiln::serialize
