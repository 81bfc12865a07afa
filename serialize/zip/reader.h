#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "serialize/io/source.h"

namespace kiln::serialize {

struct ZipEntry {
  std::string name;
  std::uint64_t header_offset = 0;
  std::uint64_t size = 0;
  std::uint64_t stored_size = 0;
  std::uint32_t checksum = 0;
  bool deflated = false;
};

/// Reads a zip, stored or deflated, of any size. Every fault in it is a `FormatError`.
///
/// LibTorch's `PyTorchStreamReader` cannot take its place. That one verifies no checksum, so a flipped bit in a weight
/// loads silently, and it refuses a zip whose entries lie in no folder, as those of an .npz or a re-zipped file do.
class ZipReader {
 public:
  using Entries = std::map<std::string, ZipEntry, std::less<>>;

  /// Reads the directory. The entries' sizes then add up to no more than the limits allow for a file of this size, so
  /// it is safe to allocate them. `source` must outlive the reader.
  explicit ZipReader(const Source& source);

  [[nodiscard]] const Entries& entries() const { return entries_; }
  /// Where the entry's stored bytes begin. They all lie inside the source.
  [[nodiscard]] std::uint64_t data_offset(const ZipEntry& entry) const;

  /// Both verify the checksum. `destination` has the entry's size.
  void read_into(const ZipEntry& entry, std::span<char> destination) const;
  [[nodiscard]] std::string read(const ZipEntry& entry) const;
  /// Verifies the checksum of bytes that were got in another way.
  static void verify(const ZipEntry& entry, std::span<const char> bytes);

 private:
  const Source* source_;
  Entries entries_;
};

}  // namespace kiln::serialize
