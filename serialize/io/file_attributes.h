#pragma once

#include <filesystem>

#include "serialize/io/descriptor.h"

namespace kiln::serialize {

/// Gives `file` the owner, group, mode and extended attributes (of which an ACL is one) of `model`, and no others.
/// Returns false where this process may not.
[[nodiscard]] bool copy_attributes(const std::filesystem::path& model, const Descriptor& file);

}  // namespace kiln::serialize
