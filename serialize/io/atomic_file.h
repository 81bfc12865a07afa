#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

namespace kiln::serialize {

/// Takes the next bytes of a file, or throws.
using Sink = std::function<void(std::string_view)>;

/// Replaces the file at `path` with what `produce` gives to its sink. After an error, a kill or a power cut, the path
/// holds the old contents or the new ones, whole; once this returns, the new ones are on the disk. A symbolic link is
/// followed and permissions are kept. A pipe or a device is written directly. `expected_size` only tunes the writing.
void write_atomically(const std::filesystem::path& path, std::uint64_t expected_size,
                      const std::function<void(const Sink&)>& produce);

}  // namespace kiln::serialize
