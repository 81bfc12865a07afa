#include "serialize/io/atomic_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>

#include <cstdio>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <string>

#include "serialize/io/descriptor.h"
#include "serialize/io/file_attributes.h"

namespace kiln::serialize {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;
constexpr mode_t kPrivateMode = 0600;

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

/// The name that a new file must take to be found at `path`, whether or not it exists yet. There is none behind
/// /dev/stdout or /proc/self/fd/N, which stand for an open file and not for its name.
std::optional<fs::path> name_behind_links(fs::path path) {
  std::error_code not_a_link;
  for (fs::path target = fs::read_symlink(path, not_a_link); !not_a_link; target = fs::read_symlink(path, not_a_link)) {
    struct statfs system{};
    if (::statfs(folder_of(path).c_str(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC) return std::nullopt;
    path = path.parent_path() / target;
  }
  return path;
}

void write_to(const Descriptor& file, const Producer& produce) {
  produce([&](std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = ::write(file.number(), bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) fail_with_errno("writing it");
      if (count > 0) bytes.remove_prefix(count);
    }
  });
}

void sync_to_disk(const Descriptor& file) {
  if (::fsync(file.number()) != 0 && errno != EINVAL) fail_with_errno("writing it to the disk");
}

Descriptor open_to_write(const fs::path& path) {
  Descriptor file(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
  if (!file.is_open()) fail_with_errno("opening it");
  return file;
}

/// A new file beside its destination, which is removed unless it takes that place.
class Draft {
 public:
  Draft(fs::path destination, mode_t mode)
      : destination_(std::move(destination)),
        folder_(folder_of(destination_)),
        // A file without a name leaves nothing behind when its writer is killed. /proc gives it one at the end.
        file_(::open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode)) {
    if (file_.is_open() && ::access(path_in_proc().c_str(), F_OK) == 0) return;
    const fs::path name = unused_name();
    const int number = ::open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
    if (number < 0) fail_with_errno("creating a file in its folder");
    file_ = Descriptor(number);
    name_ = name;
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!name_.empty()) ::unlink(name_.c_str());
  }

  [[nodiscard]] const Descriptor& file() const { return file_; }

  void commit(const Producer& produce) {
    write_to(file_, produce);
    sync_to_disk(file_);
    if (name_.empty()) {
      const fs::path name = unused_name();
      if (::linkat(AT_FDCWD, path_in_proc().c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        fail_with_errno("creating a file in its folder");
      }
      name_ = name;
    }
    if (::rename(name_.c_str(), destination_.c_str()) != 0) fail_with_errno("putting the new file in place");
    name_.clear();
    const Descriptor folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder.is_open()) sync_to_disk(folder);
  }

 private:
  [[nodiscard]] std::string path_in_proc() const { return "/proc/self/fd/" + std::to_string(file_.number()); }

  [[nodiscard]] fs::path unused_name() const {
    std::random_device random;
    return folder_ / (".kiln-" + std::to_string(random()) + "-" + std::to_string(random()) + ".tmp");
  }

  fs::path destination_;
  fs::path folder_;
  Descriptor file_;
  fs::path name_;
};

/// Returns false, having changed nothing, where no new file can stand in for the old one.
bool try_to_replace(const fs::path& name, const Producer& produce) {
  try {
    Draft draft(name, kPrivateMode);
    if (!copy_attributes(name, draft.file())) return false;
    draft.commit(produce);
    return true;
  } catch (const FileError& error) {
    // Its folder takes no new file, or the file is mounted by itself, as into a container.
    const int cause = error.number();
    if (cause == EACCES || cause == EPERM || cause == EROFS || cause == EBUSY) return false;
    throw;
  }
}

bool is_mapped_by_this_process(const fs::path& path, const struct stat& status) {
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string name;
    unsigned major = 0;
    unsigned minor = 0;
    char colon = 0;
    ino_t inode = 0;
    fields >> skipped >> skipped >> skipped >> std::hex >> major >> colon >> minor >> std::dec >> inode >> std::ws;
    if (inode != status.st_ino || !std::getline(fields, name)) continue;
    // Btrfs and overlayfs give another device here than to `stat`.
    std::error_code deleted;
    if (makedev(major, minor) == status.st_dev || fs::equivalent(name, path, deleted)) return true;
  }
  return false;
}

/// Takes the room first, so that a full disk or a limit on sizes leaves the old contents.
void overwrite(const fs::path& path, const struct stat& old, const Producer& produce) {
  if (is_mapped_by_this_process(path, old)) {
    throw FileError(
        "it can only be overwritten in place, as when it has hard links, and that would change the tensors that this "
        "process has mapped from it. Save to another path, or load it without mapping",
        ETXTBSY);
  }
  const Descriptor file = open_to_write(path);
  off_t size = 0;
  produce([&](std::string_view bytes) { size += static_cast<off_t>(bytes.size()); });
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(size, limit.rlim_cur)) {
    fail_with_errno("making room for it", EFBIG);
  }
  const auto resize = [&](off_t length) {
    if (::ftruncate(file.number(), length) != 0) fail_with_errno("writing it");
  };
  if (::fallocate(file.number(), 0, 0, size) != 0 && errno != EOPNOTSUPP) {
    const int cause = errno;
    resize(old.st_size);
    fail_with_errno("making room for it", cause);
  }
  write_to(file, produce);
  resize(::lseek(file.number(), 0, SEEK_CUR));
  sync_to_disk(file);
}

}  // namespace

void write_atomically(const fs::path& path, const Producer& produce) {
  check_path(path);
  struct stat old{};
  if (::stat(path.c_str(), &old) != 0) {
    if (errno != ENOENT) fail_with_errno("opening it");
    Draft(name_behind_links(path).value_or(path), kNewFileMode).commit(produce);
    return;
  }
  if (!S_ISREG(old.st_mode)) {
    write_to(open_to_write(path), produce);
    return;
  }
  // A rename would replace a read-only file without asking.
  if (::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0) fail_with_errno("opening it");
  const std::optional<fs::path> name = name_behind_links(path);
  if (name && old.st_nlink <= 1 && try_to_replace(*name, produce)) return;
  overwrite(path, old, produce);
}

}  // namespace kiln::serialize
