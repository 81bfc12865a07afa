#pragma once

#include <sys/stat.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// All that kiln asks of the operating system beyond POSIX. A port to another system is one file that defines these.
namespace kiln::platform {

/// The size of a core's data cache at this level, where the system says.
std::optional<std::int64_t> cache_bytes(int level);

/// Whether this is an Arm CPU with the feature that LLVM calls "dotprod", "i8mm" or "bf16".
bool has_arm_feature(std::string_view name);

/// Only advice: where the system declines, the pages are ordinary ones.
void prefer_huge_pages(void* start, std::size_t bytes);

/// Whether this process came from `fork` without `exec`, even before kiln was loaded.
bool was_forked();

/// A part of a file in this process's memory.
struct Mapping {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  std::uint64_t file_offset = 0;
  dev_t device = 0;
  ino_t inode = 0;
  bool is_private = false;
  /// Empty for a file that was deleted or replaced, which nobody can open any more.
  std::string path;
};
std::vector<Mapping> file_mappings();

/// When the file last changed. Unlike the time of modification, this one cannot be set back, as `cp -p` would.
std::chrono::nanoseconds change_time(const struct stat& status);

/// Whether the links in `folder` stand for open files and not for their names, as /dev/stdout's target does.
bool has_links_to_open_files(const std::filesystem::path& folder);

/// Opens a new file that has no name, and is gone with its last descriptor or mapping. Gives -1 where it cannot.
int open_nameless_file(const std::filesystem::path& folder, mode_t mode);
bool can_be_named(int nameless);

// These return false, and leave the cause in `errno`, where they fail.

bool give_name(int nameless, const std::filesystem::path& name);
/// Takes the room for `bytes` on the disk, if the file system can do so in advance.
bool reserve_room(int file, off_t bytes);
/// Appends the first `bytes` of `from`. A file system that can share blocks between files copies nothing.
bool copy_contents(int from, int to, off_t bytes);
/// Gives `file` the extended attributes of `model`, of which an ACL is one, and no others.
bool copy_extended_attributes(const std::filesystem::path& model, int file);

}  // namespace kiln::platform
