#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <map>
#include <sstream>

#include "platform/system.h"

namespace kiln::platform {
namespace {

std::string path_in_proc(int file) { return "/proc/self/fd/" + std::to_string(file); }

using ExtendedAttributes = std::map<std::string, std::string>;

/// `file` is a path or a descriptor, whichever `list` and `get` take. Nothing where one cannot be read.
std::optional<ExtendedAttributes> read_extended_attributes(auto file, auto list, auto get) {
  std::string buffer(std::max(XATTR_LIST_MAX, XATTR_SIZE_MAX), '\0');
  ssize_t size = list(file, buffer.data(), buffer.size());
  if (size < 0) return errno == ENOTSUP ? std::optional(ExtendedAttributes()) : std::nullopt;
  std::istringstream names(buffer.substr(0, size));
  ExtendedAttributes attributes;
  for (std::string name; std::getline(names, name, '\0');) {
    size = get(file, name.c_str(), buffer.data(), buffer.size());
    if (size < 0) return std::nullopt;
    attributes[name] = buffer.substr(0, size);
  }
  return attributes;
}

}  // namespace

std::optional<std::int64_t> cache_bytes(int level) {
  // `sysconf` knows these only on x86.
  for (int index = 0;; ++index) {
    const std::string folder = "/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index);
    int its_level = 0;
    std::string type;
    std::int64_t kibibytes = 0;
    if (!(std::ifstream(folder + "/level") >> its_level)) return std::nullopt;
    std::ifstream(folder + "/type") >> type;
    std::ifstream(folder + "/size") >> kibibytes;
    if (its_level == level && type != "Instruction" && kibibytes > 0) return kibibytes << 10;
  }
}

bool has_arm_feature([[maybe_unused]] std::string_view name) {
#ifdef __aarch64__
  if (name == "dotprod") return (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  if (name == "i8mm") return (::getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
  if (name == "bf16") return (::getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#endif
  return false;
}

void prefer_huge_pages(void* start, std::size_t bytes) { ::madvise(start, bytes, MADV_HUGEPAGE); }

bool was_forked() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBetweenNameAndFlags = 6;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  for (int field = 0; field < kFieldsBetweenNameAndFlags; ++field) fields >> status;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

std::vector<Mapping> file_mappings() {
  std::vector<Mapping> mappings;
  std::ifstream table("/proc/self/maps");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    Mapping one;
    std::string permissions;
    unsigned major = 0;
    unsigned minor = 0;
    char separator = 0;
    fields >> std::hex >> one.begin >> separator >> one.end >> permissions >> one.file_offset;
    fields >> major >> separator >> minor >> std::dec >> one.inode >> std::ws;
    if (one.inode == 0 || !std::getline(fields, one.path)) continue;
    one.device = makedev(major, minor);
    one.is_private = permissions.ends_with('p');
    if (one.path.ends_with(" (deleted)")) one.path.clear();
    mappings.push_back(std::move(one));
  }
  return mappings;
}

std::chrono::nanoseconds change_time(const struct stat& status) {
  return std::chrono::seconds(status.st_ctim.tv_sec) + std::chrono::nanoseconds(status.st_ctim.tv_nsec);
}

bool has_links_to_open_files(const std::filesystem::path& folder) {
  struct statfs system{};
  return ::statfs(folder.c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

int open_nameless_file(const std::filesystem::path& folder, mode_t mode) {
  return ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
}

bool can_be_named(int nameless) { return ::access(path_in_proc(nameless).c_str(), F_OK) == 0; }

bool give_name(int nameless, const std::filesystem::path& name) {
  return ::linkat(AT_FDCWD, path_in_proc(nameless).c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

bool reserve_room(int file, off_t bytes) { return ::fallocate(file, 0, 0, bytes) == 0 || errno == EOPNOTSUPP; }

bool copy_contents(int from, int to, off_t bytes) {
  for (off_t done = 0; done < bytes;) {
    if (::copy_file_range(from, &done, to, nullptr, bytes - done, 0) <= 0) return false;
  }
  return true;
}

bool copy_extended_attributes(const std::filesystem::path& model, int file) {
  const auto wanted = read_extended_attributes(model.c_str(), ::listxattr, ::getxattr);
  // A new file may have some from its folder, such as a default ACL.
  const auto present = read_extended_attributes(file, ::flistxattr, ::fgetxattr);
  if (!wanted || !present) return false;
  for (const auto& [name, value] : *present) {
    if (!wanted->contains(name) && ::fremovexattr(file, name.c_str()) != 0) return false;
  }
  for (const auto& [name, value] : *wanted) {
    if (present->contains(name) && present->at(name) == value) continue;
    if (::fsetxattr(file, name.c_str(), value.data(), value.size(), 0) != 0) return false;
  }
  return true;
}

}  // namespace kiln::platform
