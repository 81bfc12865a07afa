#include "serialize/io/atomic_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>
#include <string>

#include "platform/system.h"
#include "serialize/io/descriptor.h"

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
    if (platform::has_links_to_open_files(folder_of(path))) return std::nullopt;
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
        // A file without a name leaves nothing behind when its writer is killed. It gets one at the end.
        file_(platform::open_nameless_file(folder_, mode)) {
    if (file_.is_open() && platform::can_be_named(file_.number())) return;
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
      if (!platform::give_name(file_.number(), name)) fail_with_errno("creating a file in its folder");
      name_ = name;
    }
    if (::rename(name_.c_str(), destination_.c_str()) != 0) fail_with_errno("putting the new file in place");
    name_.clear();
    const Descriptor folder(::open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (folder.is_open()) sync_to_disk(folder);
  }

 private:
  [[nodiscard]] fs::path unused_name() const {
    std::random_device random;
    return folder_ / (".kiln-" + std::to_string(random()) + "-" + std::to_string(random()) + ".tmp");
  }

  fs::path destination_;
  fs::path folder_;
  Descriptor file_;
  fs::path name_;
};

/// Gives `file` the owner, group, mode and extended attributes of `model`, or returns false where this process may not.
/// What is equal already is not set, since some file systems refuse every change of owner or mode.
bool copy_attributes(const fs::path& model, const Descriptor& file) {
  struct stat wanted{};
  struct stat present{};
  if (::stat(model.c_str(), &wanted) != 0 || ::fstat(file.number(), &present) != 0) return false;
  const bool same_owners = present.st_uid == wanted.st_uid && present.st_gid == wanted.st_gid;
  if (!same_owners && ::fchown(file.number(), wanted.st_uid, wanted.st_gid) != 0) return false;
  if (!platform::copy_extended_attributes(model, file.number()) || ::fstat(file.number(), &present) != 0) return false;
  return present.st_mode == wanted.st_mode || ::fchmod(file.number(), wanted.st_mode & ALLPERMS) == 0;
}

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
  return std::ranges::any_of(platform::file_mappings(), [&](const platform::Mapping& mapping) {
    // Btrfs and overlayfs give a mapping another device than they give `stat`.
    std::error_code deleted;
    return mapping.inode == status.st_ino &&
           (mapping.device == status.st_dev || fs::equivalent(mapping.path, path, deleted));
  });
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
  if (!platform::reserve_room(file.number(), size)) {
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
