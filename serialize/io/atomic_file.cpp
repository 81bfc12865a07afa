#include "serialize/io/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <random>
#include <string>

#include "serialize/io/descriptor.h"
#include "serialize/io/file_writer.h"

namespace kiln::serialize {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;

/// Unlike `fs::canonical`, this follows a link to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  std::error_code not_a_link;
  for (fs::path target = fs::read_symlink(path, not_a_link); !not_a_link; target = fs::read_symlink(path, not_a_link)) {
    path = path.parent_path() / target;
  }
  return path;
}

/// A new file beside its destination, which is removed unless it takes that place.
class Draft {
 public:
  explicit Draft(fs::path destination)
      : destination_(std::move(destination)),
        folder_(destination_.has_parent_path() ? destination_.parent_path() : "."),
        // A file without a name leaves nothing behind when its writer is killed. /proc gives it one at the end.
        file_(::open(folder_.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode)) {
    if (file_.is_open() && ::access(path_in_proc().c_str(), F_OK) == 0) return;
    const fs::path name = unused_name();
    const int number = ::open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
    if (number < 0) fail_with_errno("creating a file in its folder");
    file_ = Descriptor(number);
    name_ = name;
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!name_.empty()) ::unlink(name_.c_str());
  }

  /// Some file systems have no permissions, which is no reason to lose the model.
  void try_set_permissions(mode_t mode) { ::fchmod(file_.number(), mode & ACCESSPERMS); }

  [[nodiscard]] const Descriptor& file() const { return file_; }

  void commit() {
    if (::fsync(file_.number()) != 0 && errno != EINVAL) fail_with_errno("writing it to the disk");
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
    if (folder.is_open() && ::fsync(folder.number()) != 0 && errno != EINVAL) {
      fail_with_errno("writing its folder to the disk");
    }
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

}  // namespace

void write_atomically(const fs::path& path, std::uint64_t expected_size,
                      const std::function<void(const Sink&)>& produce) {
  check_path(path);
  struct stat old{};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (!exists && errno != ENOENT) fail_with_errno("opening it");
  if (exists && !S_ISREG(old.st_mode)) {
    const Descriptor device(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!device.is_open()) fail_with_errno("opening it");
    produce([&](std::string_view bytes) { write_all(device, bytes); });
    return;
  }
  // A rename would replace a read-only file without asking.
  if (exists && ::faccessat(AT_FDCWD, path.c_str(), W_OK, AT_EACCESS) != 0) fail_with_errno("opening it");

  Draft draft(follow_links(path));
  if (exists) draft.try_set_permissions(old.st_mode);
  FileWriter writer(draft.file(), expected_size);
  produce([&](std::string_view bytes) { writer.append(bytes); });
  writer.finish();
  draft.commit();
}

}  // namespace kiln::serialize
