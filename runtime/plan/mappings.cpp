#include "runtime/plan/mappings.h"

#include <kiln/error.h>
#include <sys/stat.h>

#include <fstream>
#include <sstream>

#include "runtime/support/memory.h"

namespace kiln::runtime {

std::shared_ptr<const MappedFile> MappedFile::under(c10::StorageImpl& storage) {
  if (!support::is_foreign(storage) || support::is_borrowed(storage)) return nullptr;
  // Reading the table takes a millisecond, and a model's weights mostly share one mapping. It stays in place for as
  // long as a storage that was found in it lives.
  struct KnownMapping {
    std::shared_ptr<const MappedFile> file;
    c10::weak_intrusive_ptr<c10::StorageImpl> witness;
  };
  thread_local std::optional<KnownMapping> last;

  if (last && last->file->contains(storage.data())) {
    const auto witness = last->witness.lock();
    if (witness && last->file->contains(witness->data()) && last->file->is_unchanged()) return last->file;
  }
  std::optional<MappedFile> found = find(storage.data());
  if (!found) return nullptr;
  last = {std::make_shared<const MappedFile>(std::move(*found)),
          c10::weak_intrusive_ptr(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage))};
  return last->file;
}

bool MappedFile::is_fresh() const {
  constexpr std::chrono::milliseconds kSeveralTicks{50};
  return std::chrono::system_clock::now().time_since_epoch() - stamp_.changed < kSeveralTicks;
}

void MappedFile::require_in_file(std::span<const std::byte> bytes) const {
  if (path_.empty() || !contains(bytes.data())) return;
  if (file_offset_ + (reinterpret_cast<std::uintptr_t>(bytes.data()) - begin_) + bytes.size() > stamp_.size) {
    throw Error("the model's weights are mapped from " + path_ + ", which has since been cut to " +
                std::to_string(stamp_.size) + " bytes. Load the model again");
  }
}

MappedFile::Stamp MappedFile::stamp_of(const std::string& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return {};
  // Unlike the time of modification, this one cannot be set back, as `cp -p` would.
  return {status.st_ino, static_cast<std::uint64_t>(status.st_size),
          std::chrono::seconds(status.st_ctim.tv_sec) + std::chrono::nanoseconds(status.st_ctim.tv_nsec)};
}

std::optional<MappedFile> MappedFile::find(const void* address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    MappedFile file;
    std::size_t dash = 0;
    file.begin_ = std::stoull(line, &dash, 16);
    file.end_ = std::stoull(line.substr(dash + 1), nullptr, 16);
    if (!file.contains(address)) continue;

    std::istringstream fields(line);
    std::string skipped;
    std::string permissions;
    std::uint64_t inode = 0;
    std::string path;
    fields >> skipped >> permissions >> std::hex >> file.file_offset_ >> skipped >> std::dec >> inode >> std::ws;
    std::getline(fields, path);
    if (!permissions.ends_with('p') || inode == 0) break;
    if (path.ends_with(" (deleted)")) return file;
    file.stamp_ = stamp_of(path);
    file.path_ = std::move(path);
    if (file.stamp_.inode == inode) return file;
    break;
  }
  return std::nullopt;
}

bool MappedFile::contains(const void* address) const {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  return begin_ <= number && number < end_;
}

}  // namespace kiln::runtime
