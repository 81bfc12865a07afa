#include "serialize/io/file_attributes.h"

#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>

namespace kiln::serialize {
namespace {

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

bool copy_extended_attributes(const char* model, int file) {
  const auto wanted = read_extended_attributes(model, ::listxattr, ::getxattr);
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

}  // namespace

// What is equal already is not set, since some file systems refuse every change of owner or mode.
bool copy_attributes(const std::filesystem::path& model, const Descriptor& file) {
  struct stat wanted{};
  struct stat present{};
  if (::stat(model.c_str(), &wanted) != 0 || ::fstat(file.number(), &present) != 0) return false;
  const bool same_owners = present.st_uid == wanted.st_uid && present.st_gid == wanted.st_gid;
  if (!same_owners && ::fchown(file.number(), wanted.st_uid, wanted.st_gid) != 0) return false;
  if (!copy_extended_attributes(model.c_str(), file.number()) || ::fstat(file.number(), &present) != 0) return false;
  return present.st_mode == wanted.st_mode || ::fchmod(file.number(), wanted.st_mode & ALLPERMS) == 0;
}

}  // namespace kiln::serialize
