#include "serialize/io/file_writer.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "serialize/io/huge_pages.h"

namespace kiln::serialize {
namespace {

constexpr std::uint64_t kSmallestBlock = std::uint64_t{512} << 10;
constexpr std::uint64_t kLargestBlock = std::uint64_t{4} << 20;
/// The two blocks are then at most a sixteenth of the file.
constexpr std::uint64_t kLeastBlocksInAFile = 32;
constexpr std::uint64_t kWritebackStep = std::uint64_t{8} << 20;

/// Over a network, only the cache keeps enough writes in flight.
bool is_on_local_disk(const Descriptor& file) {
  constexpr int kXfsMagic = 0x58465342;
  struct statfs system{};
  if (::fstatfs(file.number(), &system) != 0) return false;
  return system.f_type == EXT4_SUPER_MAGIC || system.f_type == kXfsMagic || system.f_type == OVERLAYFS_SUPER_MAGIC;
}

/// Returns whether that changed anything.
bool set_direct(const Descriptor& file, bool direct) {
  const int flags = ::fcntl(file.number(), F_GETFL);
  const int wanted = direct ? flags | O_DIRECT : flags & ~O_DIRECT;
  return flags >= 0 && wanted != flags && ::fcntl(file.number(), F_SETFL, wanted) == 0;
}

}  // namespace

void write_all(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(file.number(), bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(static_cast<std::size_t>(count));
      continue;
    }
    // A direct write is refused for its alignment, as after a short one. The cache takes any.
    const bool try_again = errno == EINTR || (errno == EINVAL && set_direct(file, false));
    if (!try_again) fail_with_errno("writing it");
  }
}

FileWriter::FileWriter(const Descriptor& file, std::uint64_t expected_size) : file_(&file) {
  const std::uint64_t size = std::min(std::bit_floor(expected_size / kLeastBlocksInAFile), kLargestBlock);
  if (size < kSmallestBlock || !is_on_local_disk(file) || !set_direct(file, true)) return;
  block_size_ = size;
  filling_ = allocate_block(size);
  sending_ = allocate_block(size);
}

FileWriter::Block FileWriter::allocate_block(std::size_t size) {
  Block block(static_cast<char*>(std::aligned_alloc(std::min(size, kHugePageBytes), size)));
  if (!block) throw std::bad_alloc();
  prefer_huge_pages(block.get(), size);
  return block;
}

void FileWriter::append(std::string_view bytes) {
  if (block_size_ == 0) {
    append_through_cache(bytes);
    return;
  }
  while (!bytes.empty()) {
    const std::size_t count = bytes.copy(filling_.get() + filled_, block_size_ - filled_);
    bytes.remove_prefix(count);
    filled_ += count;
    if (filled_ == block_size_) send_block();
  }
}

void FileWriter::finish() {
  if (block_size_ == 0) return;
  if (sent_.valid()) sent_.get();
  set_direct(*file_, false);
  write_all(*file_, {filling_.get(), filled_});
}

void FileWriter::append_through_cache(std::string_view bytes) {
  write_all(*file_, bytes);
  written_ += bytes.size();
  if (written_ - sent_to_disk_ < kWritebackStep) return;
  ::sync_file_range(file_->number(), static_cast<off_t>(sent_to_disk_), static_cast<off_t>(written_ - sent_to_disk_),
                    SYNC_FILE_RANGE_WRITE);
  sent_to_disk_ = written_;
}

void FileWriter::send_block() {
  if (sent_.valid()) sent_.get();
  std::swap(filling_, sending_);
  filled_ = 0;
  // Deferred to the next wait where the process may start no more threads.
  sent_ = std::async(std::launch::async | std::launch::deferred,
                     [this] { write_all(*file_, {sending_.get(), block_size_}); });
}

}  // namespace kiln::serialize
