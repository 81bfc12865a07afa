#include "runtime/plan/mappings.h"

#include <kiln/error.h>
#include <sys/stat.h>

#include "platform/system.h"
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
  return {status.st_ino, static_cast<std::uint64_t>(status.st_size), platform::change_time(status)};
}

std::optional<MappedFile> MappedFile::find(const void* address) {
  for (platform::Mapping& mapping : platform::file_mappings()) {
    MappedFile file;
    file.begin_ = mapping.begin;
    file.end_ = mapping.end;
    if (!file.contains(address) || !mapping.is_private) continue;
    file.file_offset_ = mapping.file_offset;
    if (mapping.path.empty()) return file;
    file.stamp_ = stamp_of(mapping.path);
    file.path_ = std::move(mapping.path);
    if (file.stamp_.inode == mapping.inode) return file;
  }
  return std::nullopt;
}

bool MappedFile::contains(const void* address) const {
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  return begin_ <= number && number < end_;
}

}  // namespace kiln::runtime
