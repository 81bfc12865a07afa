#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <span>
#include <string>

#include "serialize/io/descriptor.h"

namespace kiln::serialize {

/// Bytes that can be read in any order.
class Source {
 public:
  /// Fills `destination` from a range that lies inside the source, or throws.
  using Copy = std::function<void(std::uint64_t offset, std::span<char> destination)>;

  /// `file` is the one that `copy` reads, if it reads one, and `path` is its name.
  Source(std::uint64_t size, Copy copy, Descriptor file = Descriptor(), std::filesystem::path path = {})
      : size_(size), copy_(std::move(copy)), file_(std::move(file)), path_(std::move(path)) {}

  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Both throw `FormatError` for a range that passes the end.
  void read_into(std::uint64_t offset, std::span<char> destination) const;
  [[nodiscard]] std::string read(std::uint64_t offset, std::uint64_t count) const;

  /// All the bytes as private, writable memory that outlives the source. Null where they cannot be mapped.
  [[nodiscard]] std::shared_ptr<char> map() const;

  /// The same, but of a copy without a name in the file's own folder, which nothing else can reach or change. Null
  /// where that folder cannot take one, or has little room.
  [[nodiscard]] std::shared_ptr<char> map_snapshot() const;

 private:
  void check_range(std::uint64_t offset, std::uint64_t count) const;

  std::uint64_t size_;
  Copy copy_;
  Descriptor file_;
  std::filesystem::path path_;
};

/// Throws `FormatError` for a folder, and `kiln::Error` where the path cannot be opened.
Source open_source(const std::filesystem::path& path);
/// The bytes from the stream's position on. The stream must outlive the source.
Source open_source(std::istream& stream);

}  // namespace kiln::serialize
