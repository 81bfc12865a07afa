#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <memory>
#include <string_view>

#include "serialize/io/descriptor.h"

namespace kiln::serialize {

/// Throws `kiln::Error` unless all of `bytes` were written.
void write_all(const Descriptor& file, std::string_view bytes);

/// Fills a new file that will be synced, and keeps the disk busy from the start so that little is left to wait for.
///
/// A large file on a local disk goes around the page cache, since filling the cache costs as much as the disk does. A
/// second thread, which does not outlive the writer, then writes one block while the caller fills the other.
class FileWriter {
 public:
  /// `expected_size` only tunes it. `file` must outlive the writer.
  FileWriter(const Descriptor& file, std::uint64_t expected_size);

  void append(std::string_view bytes);
  /// Returns once the kernel has every byte.
  void finish();

 private:
  struct Free {
    void operator()(char* start) const { std::free(start); }
  };
  using Block = std::unique_ptr<char, Free>;

  static Block allocate_block(std::size_t size);
  void append_through_cache(std::string_view bytes);
  void send_block();

  const Descriptor* file_;
  std::uint64_t written_ = 0;
  std::uint64_t sent_to_disk_ = 0;

  /// Zero where the file goes through the cache.
  std::size_t block_size_ = 0;
  std::size_t filled_ = 0;
  Block filling_;
  Block sending_;
  /// Last, so that its destructor waits before the block is freed.
  std::future<void> sent_;
};

}  // namespace kiln::serialize
