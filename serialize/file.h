#pragma once

#include <filesystem>
#include <iosfwd>

#include "serialize/contents.h"
#include "serialize/program/state.h"

namespace kiln::serialize {

struct LoadOptions {
  /// Maps the file copy-on-write instead of reading it, and skips the weights' checksums. A stream is always read.
  bool map = false;
  UnlistedOps unlisted_ops = UnlistedOps::Refuse;
};

/// Writes a `torch.save` zip of the dict that `Contents` describes. Equal states give equal bytes. It is as safe as
/// `write_atomically`. Throws `FileError` where the system refuses, and `kiln::Error` for a state that cannot be saved.
void save(const State& state, const std::filesystem::path& path);
/// The stream need not be seekable.
void save(const State& state, std::ostream& stream);

/// Reads what `save`, Python's `torch.save(fast)` or C++'s `torch::save(fast)` wrote, and runs no code from it. Throws
/// `FormatError` for a damaged, foreign or newer file, and `FileError` for one that cannot be read.
State load(const std::filesystem::path& path, const LoadOptions& options = {});
/// Reads from the stream's position to its end. It need not be seekable.
State load(std::istream& stream, const LoadOptions& options = {});

/// The tensors of a Python `state_dict` file, of a checkpoint that holds one under "state_dict", or of a kiln file or
/// a safetensors file, under the file's own keys. Runs no code from it.
NamedTensors load_state_dict(const std::filesystem::path& path);

}  // namespace kiln::serialize
