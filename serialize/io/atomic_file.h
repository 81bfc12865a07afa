#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

namespace kiln::serialize {

/// Takes the next bytes of a file, or throws.
using Sink = std::function<void(std::string_view)>;
/// Gives all the bytes of a file to a sink. It may be called more than once.
using Producer = std::function<void(const Sink&)>;

/// Writes the file at `path`, which ends up as if it had been opened and written: it keeps its owner, mode, extended
/// attributes and links. Once this returns, the new contents are on the disk. Throws `FileError`.
///
/// A new file takes the old one's place, so that after an error, a kill or a power cut the path holds one of them
/// whole. Where that would show, as with hard links, /proc/self/fd/N or an owner that this process cannot give, the
/// file is overwritten, and only a lack of room is sure to leave the old contents. A pipe or a device is written
/// directly.
void write_atomically(const std::filesystem::path& path, const Producer& produce);

}  // namespace kiln::serialize
